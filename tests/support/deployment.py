"""A builder, a broker and a customer, each with a home of its own, and their servers."""

import contextlib
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import semiopen
from support.engines import pack_for
from support.paths import TESTS
from support.processes import SEMIOPEN, wait_until

SIMULATED = {"tee": "simulated", "disclose_weights": True}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    """A `semiopen` command that runs until it is stopped, with its output in a file."""

    def __init__(self, folder, home, arguments, prelude=None, **options):
        self.log_path = Path(folder, f"log-{len(list(Path(folder).glob('log-*')))}")
        command = SEMIOPEN
        if prelude:
            command = [sys.executable, "-c", f"{prelude}\nfrom semiopen.cli import main\nmain()"]
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=folder,
                env={
                    **os.environ,
                    "SEMIOPEN_HOME": str(home),
                    "PYTHONPATH": str(TESTS),
                },
                start_new_session=True,
                **options,
            )

    @property
    def log(self):
        return self.log_path.read_text()

    def await_log(self, pattern):
        def found():
            has_ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not has_ended, self.log
            return match

        return wait_until(found, 120)

    def ready(self):
        self.await_log("Ready on")
        return self

    def stop(self):
        self.process.terminate()
        return self.wait()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def wait(self):
        status = self.process.wait(120)
        assert "Traceback" not in self.log, self.log
        return status


class Deployment:
    def __init__(self, folder, package, builder_home):
        self.folder, self.package, self.builder_home = folder, package, builder_home
        self.broker_home, self.customer_home = folder / "broker", folder / "customer"
        self.builder = semiopen.Licensing(builder_home)
        self.ledger = semiopen.Licensing(self.broker_home)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._servers = []
        self._files = 0

    def new_path(self, name):
        self._files += 1
        return self.folder / f"{name}-{self._files}.json"

    def issue(self, **terms):
        """A licence that the broker's ledger holds: its id and its file."""
        path = self.new_path("license")
        usual = {"customer": "Acme", "expires": "30d", "tokens": "1M", "broker": self.url}
        kind = {} if "tee" in terms else SIMULATED
        state = self.builder.issue(self.package, path, **usual | kind | terms)
        self.transfer()
        return state.terms.license_id, path

    def transfer(self):
        path = self.new_path("export")
        self.builder.export_keys(self.package, path, air_gapped=True)
        self.ledger.import_keys(path)

    def state(self, license_id):
        (state,) = [each for each in self.ledger.licenses() if each.terms.license_id == license_id]
        return state

    def start(self, home, *arguments, **options):
        self._servers.append(Server(self.folder, home, arguments, **options))
        return self._servers[-1]

    def start_broker(self, *arguments, **options):
        command = ("broker", "serve", "--port", self.port, "--no-download", *arguments)
        return self.start(self.broker_home, *command, **options).ready()

    def start_enclave(self, license, *arguments, file=None, port=0, **options):
        file = file or self.new_path("enclave")
        server = self.start(
            self.customer_home,
            *("enclave", "serve", self.package, "--license", license, "--connection-file", file),
            *("--listen", f"127.0.0.1:{port}", *arguments),
            **options,
        )
        server.file = file
        return server

    def load(self, **options):
        with self.as_customer():
            return semiopen.SemiOpenModel.from_pretrained(self.package, **options)

    @contextlib.contextmanager
    def as_customer(self):
        before = os.environ["SEMIOPEN_HOME"]
        os.environ["SEMIOPEN_HOME"] = str(self.customer_home)
        try:
            yield
        finally:
            os.environ["SEMIOPEN_HOME"] = before

    def close(self):
        for server in self._servers:
            server.kill()


@contextlib.contextmanager
def deployed(folder, source, engine="onnx"):
    """Packs under a new builder's home, so that no test sees another's licences."""
    before = os.environ["SEMIOPEN_HOME"]
    os.environ["SEMIOPEN_HOME"] = str(folder / "builder")
    try:
        package = pack_for(engine, source, folder / "package")
    finally:
        os.environ["SEMIOPEN_HOME"] = before
    with contextlib.closing(Deployment(folder, package, folder / "builder")) as deployment:
        yield deployment
