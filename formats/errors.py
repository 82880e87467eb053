"""Every error that semiopen raises on purpose, subclassed where a caller would act differently.

No message may hold a key, a sealed weight, a user's text, a token id or an activation.
"""


class SemiOpenError(Exception):
    """The base of semiopen's errors. `message` names the cause, and `hint` says what to do."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message} {self.hint}" if self.hint else self.message


class DataError(SemiOpenError):
    """A file of text samples cannot be read, or could be read in more than one way."""


class SourceError(SemiOpenError):
    """A model or package cannot be found, fetched or read."""


class UnsupportedModelError(SemiOpenError):
    """This architecture cannot be split between an enclave and open layers."""


class RecoveryError(SemiOpenError):
    """At every depth tried, an attack rebuilt more of the model than the vendor allows."""


class FormatError(SemiOpenError):
    """A file or message is malformed."""


class NewerFormatError(FormatError):
    """A file or message comes from a later release of semiopen."""


class IntegrityError(SemiOpenError):
    """Signed or sealed bytes were changed, added or removed."""


class SignerError(SemiOpenError):
    """The signer is not the expected one."""


class WrongPackageError(SemiOpenError):
    """A licence, enclave, fine-tune or adapter belongs to another package or seal."""

    seal_ids: tuple[str, ...] = ()  # The seals that a licence or an enclave would accept.
    revision: str | None = None  # A hub revision that holds one of them, if that is known.


class ProtocolError(SemiOpenError):
    """A client, enclave or broker is too old for its peer. The hint names the one to upgrade."""


class KeyStoreError(SemiOpenError):
    """The vendor's key store cannot be opened or changed."""


class MissingKeyError(KeyStoreError):
    """The key store does not hold the key that is needed."""


class LicenseError(SemiOpenError):
    """A licence cannot be issued, changed or used, or has run out."""


class GrantError(SemiOpenError):
    """The vendor could not be asked for a key or refused, or the enclave refused the answer."""


class OutageError(GrantError):
    """No broker can decide just now, as during a restart. An enclave answers by asking again."""


class EnclaveError(SemiOpenError):
    """The enclave cannot be started or reached, or refused a call."""


class StateGoneError(EnclaveError):
    """The enclave no longer holds a cached state. The client answers by replaying its tokens."""


class SealedError(SemiOpenError):
    """The operation would need to see or change what is inside the seal."""


class SemiOpenWarning(UserWarning):
    """Something weakens a result, and does not stop it."""
