"""Text samples on which next-token loss is scored. These two functions are documented here."""

from semiopen.vendor_sdk.samples.default import default_samples
from semiopen.vendor_sdk.samples.reader import read_samples

__all__ = ["default_samples", "read_samples"]
