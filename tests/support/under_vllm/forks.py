"""A process that has imported vLLM, and forks for each engine, to spare each the imports."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Client, Listener

from support.under_vllm.releases import PYTHON, environment, usual_options


class Raised(Exception):
    """What an action raised, as "Class: words"."""

    def __init__(self, words, outputs=None):
        super().__init__(words)
        self.outputs = outputs


class Engine:
    """Calls the functions in `actions`, in a process of its own."""

    def __init__(self, connection):
        self._connection = connection
        self.pid = connection.recv()

    def __getattr__(self, name):
        def call(*args, **kwargs):
            self._connection.send((name, args, kwargs))
            assert self._connection.poll(600), f"{name} hangs"
            result, raised = self._connection.recv()
            if raised:
                raise Raised(*raised)
            return result

        return call


class Forks:
    def __init__(self, release, **settings):
        self.options = usual_options(release)
        self._folder = tempfile.TemporaryDirectory()
        self._listener = Listener(f"{self._folder.name}/socket")
        settings = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", **settings}
        self._process = subprocess.Popen(
            [PYTHON, "-m", __name__, self._listener.address],
            env=environment(release, **settings),
            stdin=subprocess.DEVNULL,
            cwd=self._folder.name,
            start_new_session=True,
        )
        self._requests = self._listener.accept()

    @contextlib.contextmanager
    def process(self, **settings):
        """It has this process's SEMIOPEN_ variables as they are now, and `settings`."""
        own = {name: value for name, value in os.environ.items() if name.startswith("SEMIOPEN_")}
        self._requests.send(own | {name: str(value) for name, value in settings.items()})
        self._requests.recv()
        with self._listener.accept() as connection:
            engine = Engine(connection)
            try:
                yield engine
                engine.stop()
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(engine.pid, signal.SIGKILL)

    @contextlib.contextmanager
    def engine(self, model, settings=None, **options):
        with self.process(**settings or {}) as engine:
            engine.start(str(model), **self.options | options)
            yield engine

    def close(self):
        self._requests.close()
        self._process.kill()
        self._process.wait()
        self._listener.close()
        self._folder.cleanup()


def _act(connection):
    from support.under_vllm import actions

    connection.send(os.getpid())
    while True:
        name, args, kwargs = connection.recv()
        try:
            connection.send((getattr(actions, name)(*args, **kwargs), None))
        except Exception as error:
            traceback.print_exc()
            outputs = actions.summaries(getattr(error, "outputs", []))
            connection.send((None, (f"{type(error).__name__}: {error}", outputs)))


def _serve(address):
    requests = Client(address)
    from support.under_vllm import actions

    actions.import_ahead()
    gc.freeze()  # vLLM collects often, and need not look through what was imported.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nothing waits for the engines.
    with contextlib.suppress(EOFError):
        while True:
            settings = requests.recv()
            if os.fork() == 0:
                try:
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    os.setsid()
                    requests.close()
                    for name in [name for name in os.environ if name.startswith("SEMIOPEN_")]:
                        del os.environ[name]
                    os.environ.update(settings)
                    _act(Client(address))
                finally:
                    os._exit(0)
            requests.send("forked")


if __name__ == "__main__":
    _serve(sys.argv[1])
