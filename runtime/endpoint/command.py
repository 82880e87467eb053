"""The command of transformers' server, with semiopen's loader and middleware."""

import contextlib
import logging
import shutil
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer
from starlette.middleware import Middleware
from transformers.cli.serve import Serve

from semiopen.formats.errors import SemiOpenError
from semiopen.runtime.client.child_enclave import socket_folder
from semiopen.runtime.compat.transformers import SERVER_LOGGERS, add_to_the_servers_app
from semiopen.runtime.endpoint.loader import PackageLoader
from semiopen.runtime.endpoint.middleware import EnclaveMiddleware, own_error
from semiopen.runtime.process.console import one_line


class _Serve(Serve):
    __doc__ = Serve.__doc__
    loader: Any

    def run(self, *args: Any, **options: Any) -> None:
        with self._loading_packages() as health_folder:
            add_to_the_servers_app(Middleware(EnclaveMiddleware, health_folder))
            super().run(*args, **options)

    def run_api_servers(self, count: int) -> None:
        with self._loading_packages():
            super().run_api_servers(count)

    @contextlib.contextmanager
    def _loading_packages(self) -> Iterator[Path]:
        if isinstance(self.loader, PackageLoader):  # This is one of several API servers.
            yield self.loader.health_folder
            return
        folder = socket_folder()
        try:
            self.loader = PackageLoader(self.loader, Path(folder))
            yield Path(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def log_own_errors_in_a_line() -> None:
    def shorten(record: logging.LogRecord) -> bool:
        if record.exc_info and isinstance(error := record.exc_info[1], SemiOpenError):
            record.msg, record.args = "%s: %s", (record.getMessage(), one_line(str(error)))
            record.exc_info = None
        return True

    for name in SERVER_LOGGERS:
        logging.getLogger(name).addFilter(shorten)


def main() -> None:
    # uvicorn raises the signal again once it has stopped, which would skip every clean-up.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(_Serve)
    try:
        app(prog_name="python -m semiopen.serve")
    except (RuntimeError, SemiOpenError) as error:
        if (own := own_error(error)) is None:
            raise
        sys.exit(one_line(f"Error: {own}"))
