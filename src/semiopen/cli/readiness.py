"""What `--json` prints for a server: one line, at the moment when it logs "Ready on"."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from semiopen.cli.output import print_json_line

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print a line of JSON when it is ready."
)

_Describe = Callable[[str, str], dict[str, Any]]
"""From the two values in a server's log line to the fields that are printed."""

_SHOWN = {"addresses", "name", "version", "package_id", "seal_id", "license_id", "tee"}  # No token.


def of_enclave(_addresses: str, path: str) -> dict[str, Any]:
    from semiopen.formats.wire.connection_file import read_connection_file

    described = read_connection_file(path).model_dump(mode="json", include=_SHOWN)
    return {"connection_file": path, **described}


def of_broker(scheme: str, address: str) -> dict[str, Any]:
    return {"url": f"{scheme}://{address}"}


class _Announcer(logging.Handler):
    def __init__(self, describe: _Describe) -> None:
        super().__init__()
        self._describe = describe

    def emit(self, record: logging.LogRecord) -> None:
        if str(record.msg).startswith("Ready on") and record.args:
            print_json_line({"ready": True, **self._describe(*map(str, record.args))})


@contextmanager
def announced(as_json: bool, describe: _Describe) -> Iterator[None]:
    logger, announcer = logging.getLogger("semiopen"), _Announcer(describe)
    if as_json:
        logger.addHandler(announcer)
    try:
        yield
    finally:
        logger.removeHandler(announcer)
