"""A builder and any number of brokers, which answer on real sockets from this process."""

import itertools
import socket
import threading

import pytest

import semiopen
from semiopen.formats.licensing.key_release import Challenge
from semiopen.formats.licensing.license import Broker
from semiopen.runtime.enclave.lease.grant_sources import HttpGrantSource
from semiopen.vendor_sdk.administration.administration import Administration
from semiopen.vendor_sdk.administration.responder import Responder
from semiopen.vendor_sdk.broker.http_app import make_app, make_server
from semiopen.vendor_sdk.broker.metrics import Metrics
from semiopen.vendor_sdk.broker.watch import Watch
from semiopen.vendor_sdk.granting.granter import Granter
from semiopen.vendor_sdk.home.home import Home
from support.deployment import SIMULATED
from support.requests import Asker


class RunningBroker:
    def __init__(self, folder, ledger=None, port=0):
        self.folder, self._home = folder, Home(folder, ledger=ledger)
        self.administration = Administration(folder, ledger=ledger)
        granter = Granter(self._home, download=False)
        self.watch = Watch(self._home, granter, None, is_scraped=True)
        self.metrics = Metrics(self.watch)
        app = make_app(granter, Responder(self._home), self.watch, self.metrics, 10_000)
        listener = socket.create_server(("127.0.0.1", port))
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._server = make_server(app, None)
        self._thread = threading.Thread(target=self._server.run, args=([listener],))
        self._thread.start()

    def stop(self):
        self._server.should_exit = True
        self._thread.join()


class Fleet:
    def __init__(self, folder, package, builder_home):
        self.folder, self.package = folder, package
        self.brokers, self._numbers = [], itertools.count()
        self.use_builder(builder_home)
        self.vendor_key = folder / "vendor.pem"
        self.vendor_key.write_text(semiopen.KeyStore(builder_home).public_key())

    def use_builder(self, home, ledger=None):
        self.builder_home, self.administration = home, Administration(home, ledger=ledger)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SEMIOPEN_LEDGER", ledger or "")
            self.builder = semiopen.Licensing(home)

    def new_path(self, name):
        return self.folder / f"{name}-{next(self._numbers)}"

    def start(self, folder=None, **options):
        self.brokers.append(broker := RunningBroker(folder or self.new_path("broker"), **options))
        broker.fingerprint = broker.administration.init_broker(self.vendor_key)
        return broker

    def issue(self, broker, package=None, **terms):
        """Returns the licence's id and its file. `broker` is a running one, a URL or None."""
        usual = {"customer": "Acme", "expires": "30d", "tokens": "1M", **SIMULATED}
        path, url = self.new_path("license"), getattr(broker, "url", broker)
        state = self.builder.issue(package or self.package, path, broker=url, **usual | terms)
        return state.terms.license_id, path

    def sync(self, broker, *, ok=True, **options):
        (result,) = self.administration.sync(broker.url, **options)
        assert result.ok == ok, result
        return result

    def join(self, broker, **options):
        return self.sync(broker, fingerprint=broker.fingerprint, **options)

    def asker(self, broker, path):
        return Asker(self, path, ledger=broker)

    def use(self, broker, path, tokens):
        """An enclave takes a lease over HTTP, uses this many tokens, and stops in good order."""
        asker, source = self.asker(broker, path), HttpGrantSource(Broker(url=broker.url))
        pending = asker.request(nonce=Challenge.parse(source.challenge(), "It").nonce)
        pending.accept(source.exchange(pending.request.to_bytes()))
        source.report(asker.statement(tokens).to_bytes())

    def close(self):
        for broker in self.brokers:
            broker._server.should_exit = True
        for broker in self.brokers:
            broker.stop()


def states(user):
    """Of a broker or a `Licensing`, by id."""
    with user._home.ledger.reading() as books:
        return {state.terms.license_id: state for state in books.licenses()}


def used(user):
    with user._home.ledger.reading() as books:
        return {each.license_id: each.used_tokens for each in books.usage(0)}
