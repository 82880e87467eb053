"""Text samples on which next-token loss is scored: the user's own files, or a default set."""

from semiopen.vendor_sdk.samples._default import default_samples
from semiopen.vendor_sdk.samples._reader import read_samples

__all__ = ["default_samples", "read_samples"]
