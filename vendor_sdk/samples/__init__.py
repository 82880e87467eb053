"""Text samples on which next-token loss is scored."""

from semiopen.vendor_sdk.samples._default import default_samples

__all__ = ["default_samples"]
