"""Internal: `doctor`, which tells a customer what is wrong and what to do about it."""

from semiopen.runtime.doctor._examination import doctor
from semiopen.runtime.doctor._findings import Diagnosis, Finding

__all__ = ["Diagnosis", "Finding", "doctor"]
