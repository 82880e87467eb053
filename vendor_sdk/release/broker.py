"""`broker serve`: the granter behind HTTP."""

import logging
import ssl
import warnings

from semiopen.formats.connection_file import is_loopback, join_address
from semiopen.formats.errors import SemiOpenError, SemiOpenWarning
from semiopen.formats.files import StrPath, user_path
from semiopen.formats.hardening import forbid_memory_dumps
from semiopen.runtime.enclave.sockets import address_of, listening
from semiopen.vendor_sdk.release.licensing import Licensing

_log = logging.getLogger("semiopen.broker")


def serve_broker(
    *,
    host: str = "127.0.0.1",
    port: int = 8750,
    tls_certificate: StrPath | None = None,
    tls_key: StrPath | None = None,
    download: bool = True,
    max_requests_per_second: int = 200,
    passphrase_file: StrPath | None = None,
) -> None:
    """Answer enclaves from SEMIOPEN_HOME's keys and ledger, until interrupted."""
    try:
        from semiopen.vendor_sdk.release.http_app import run_app
    except ModuleNotFoundError as error:
        raise SemiOpenError(
            f"The broker needs {error.name}.", "Install semiopen with its `broker` extra."
        ) from None
    forbid_memory_dumps()
    tls = _tls_context(tls_certificate, tls_key)
    if tls is None and not is_loopback(host):
        warnings.warn(
            "Without TLS, onlookers can read licence terms and usage, though no key.",
            SemiOpenWarning,
            stacklevel=2,
        )
    licensing = Licensing(passphrase_file=passphrase_file)
    licensing._keyring.read()  # Asks for any passphrase now, while someone is there to type it.
    with listening(join_address(host, port)) as listener:
        listener.listen()
        _log.info("Ready on %s://%s", "https" if tls else "http", address_of(listener))
        run_app(licensing._granter(download), listener, tls, max_requests_per_second)


def _tls_context(certificate: StrPath | None, key: StrPath | None) -> ssl.SSLContext | None:
    if certificate is None:
        if key is not None:
            raise SemiOpenError("A TLS key needs its certificate.")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(user_path(certificate), user_path(key or certificate), password=b"")
    except OSError as error:
        raise SemiOpenError(
            f"The TLS certificate and key cannot be loaded: {error.strerror}.",
            "Give PEM files that belong together, with no passphrase on the key.",
        ) from None
    return context
