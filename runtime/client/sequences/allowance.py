"""What may still be sent, once a licence has refused a step."""

from typing import Self

from semiopen.formats.errors import LicenseError
from semiopen.formats.wire.frames import Status


class Allowance:
    def __init__(self, refusal: LicenseError, step_tokens: int, tokens_to_come: int) -> None:
        self.step_tokens = step_tokens
        self.tokens = step_tokens + tokens_to_come
        self._refusal, self._is_renewable = refusal, bool(tokens_to_come)

    @classmethod
    def after(cls, refusal: LicenseError, refused_tokens: int, status: Status) -> Self | None:
        """None if no smaller step would pass.

        An enclave asks for all that a step needs before it refuses. However small its lease was,
        it now holds as much as it ever will.
        """
        if not 0 < (left := status.tokens_left or 0) < refused_tokens:
            return None
        return cls(refusal, left, 0 if status.renewal else status.license_tokens_left or 0)

    def refusal_of(self, tokens: int) -> LicenseError:
        """The enclave's own, unless that blames the size of a lease for what the licence lacks."""
        if self._is_renewable and tokens > self.tokens:
            return LicenseError(
                f"This sequence needs {tokens:,} tokens, and the licence has {self.tokens:,} left.",
                "Ask the vendor to top up the licence.",
            )
        return self._refusal
