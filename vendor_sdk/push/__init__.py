"""Publishing a package to a Hugging Face hub."""

from semiopen.vendor_sdk.push._publishing import PushResult, push

__all__ = ["PushResult", "push"]
