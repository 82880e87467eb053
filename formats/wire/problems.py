"""Errors as they travel between a client, an enclave and a granter."""

from typing import Self

from semiopen.formats import errors
from semiopen.formats.documents import OpenRecord

_ERROR_CODES: dict[str, type[errors.SemiOpenError]] = {
    "state_gone": errors.StateGoneError,
    "missing_key": errors.MissingKeyError,
    "key_store": errors.KeyStoreError,
    "newer_format": errors.NewerFormatError,
    "format": errors.FormatError,
    "integrity": errors.IntegrityError,
    "signer": errors.SignerError,
    "outage": errors.OutageError,
    "grant": errors.GrantError,
    "protocol": errors.ProtocolError,
    "wrong_package": errors.WrongPackageError,
    "license": errors.LicenseError,
    "source": errors.SourceError,
    "unsupported_model": errors.UnsupportedModelError,
}


class Problem(OpenRecord):
    """An error on its way to another process."""

    code: str
    message: str
    hint: str | None = None

    @classmethod
    def from_error(cls, error: errors.SemiOpenError) -> Self:
        code = next((c for c, kind in _ERROR_CODES.items() if isinstance(error, kind)), "enclave")
        return cls(code=code, message=error.message, hint=error.hint)

    def to_error(self) -> errors.SemiOpenError:
        return _ERROR_CODES.get(self.code, errors.EnclaveError)(self.message, self.hint)
