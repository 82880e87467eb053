"""`broker serve`: the granter behind HTTP."""

import logging
import ssl
import warnings

from semiopen.formats.errors import SemiOpenError, SemiOpenWarning
from semiopen.formats.files import StrPath, user_path
from semiopen.formats.wire.connection_file import is_loopback, join_address
from semiopen.runtime.process.hardening import forbid_memory_dumps
from semiopen.runtime.process.sockets import address_of, listening
from semiopen.vendor_sdk.granting.granter import Granter
from semiopen.vendor_sdk.home.home import Home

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
    """Grant leases to enclaves over HTTP, from SEMIOPEN_HOME's keys and ledger, until interrupted.

    This needs the `broker` extra.

    Args:
        host: The broker listens on this address.
        port: The broker listens on this port.
        tls_certificate: This PEM file holds the broker's certificate. With none, it speaks plain
            HTTP, on which onlookers can read licence terms and usage, though no key.
        tls_key: This PEM file holds the certificate's key, if the certificate's own file does not.
        download: Unless this is false, AMD's and Intel's certificates are fetched when needed.
        max_requests_per_second: An address that asks more often than this is told to wait.
        passphrase_file: This file holds the key store's passphrase, if it has one. By default it is
            SEMIOPEN_PASSPHRASE_FILE, and without that the terminal asks.
    """
    try:
        from semiopen.vendor_sdk.broker.http_app import run_app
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
    home = Home(passphrase_file=passphrase_file)
    granter = Granter(home, download)
    home.keyring.read()  # Asks for any passphrase now, while someone is there to type it.
    with listening(join_address(host, port)) as listener:
        listener.listen()
        _log.info("Ready on %s://%s", "https" if tls else "http", address_of(listener))
        run_app(granter, listener, tls, max_requests_per_second)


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
