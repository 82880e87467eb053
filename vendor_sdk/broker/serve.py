"""`broker serve`: the granter behind HTTP."""

import contextlib
import logging
import ssl
import warnings

from semiopen.formats.errors import SemiOpenError, SemiOpenWarning
from semiopen.formats.files import StrPath, user_path
from semiopen.formats.wire.connection_file import is_loopback, join_address
from semiopen.runtime.process.hardening import forbid_memory_dumps
from semiopen.runtime.process.sockets import accept_in_background, address_of, listening
from semiopen.vendor_sdk.administration.responder import Responder
from semiopen.vendor_sdk.broker.watch import Watch
from semiopen.vendor_sdk.granting.granter import Granter
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.keys.certificates import read_certificates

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
    ledger: str | None = None,
    metrics: str | None = None,
) -> None:
    """Grant leases to enclaves over HTTP, from SEMIOPEN_HOME's keys and ledger, until interrupted.

    This needs the `broker` extra. It raises at once if the key store or the ledger cannot be used.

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
        ledger: The ledger is in the PostgreSQL database at this URL, which other brokers may share.
            By default it is SEMIOPEN_LEDGER, and without that a file in the home.
        metrics: `/metrics` and `/health` are served over plain HTTP at this `HOST:PORT`. The
            metrics name your customers, so keep it private.
    """
    try:
        from semiopen.vendor_sdk.broker.http_app import make_app, make_server
        from semiopen.vendor_sdk.broker.metrics import Metrics, Monitor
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
    home = Home(passphrase_file=passphrase_file, ledger=ledger)
    home.keyring.read()  # Asks for any passphrase now, while someone is there to type it.
    # An expired grant key does not stop the start, since only a running broker can be sent another.
    home.ledger.check_health()
    home.note_roles()
    granter = Granter(home, download)
    watch = Watch(home, granter, _certificate_end(tls_certificate), metrics is not None)
    counts = Metrics(watch)
    app = make_app(granter, Responder(home), watch, counts, max_requests_per_second)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(listening(join_address(host, port)))
        monitor = None if metrics is None else stack.enter_context(listening(metrics))
        _log.info("The ledger is %s, in %s.", home.ledger.id, home.ledger.where)
        stack.enter_context(watch.running())
        if monitor:
            accept_in_background(monitor, Monitor(counts, watch).attend)
            _log.info("Metrics on %s", address_of(monitor))
        listener.listen()
        _log.info("Ready on %s://%s", "https" if tls else "http", address_of(listener))
        make_server(app, tls).run([listener])


def _certificate_end(path: StrPath | None) -> float | None:
    """Of the broker's own, which is the first. An expired one after it may be a harmless extra."""
    try:
        return None if path is None else read_certificates(path)[0].not_valid_after_utc.timestamp()
    except SemiOpenError as error:  # OpenSSL has taken the file, and is the less strict.
        _log.warning("Warning: The end of the TLS certificate cannot be watched. %s", error)
        return None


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
