"""What `--json` prints for an enclave: one line, once clients can connect."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import click

from semiopen.cli.output import print_json_line

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print a line of JSON when it is ready."
)

_SHOWN = {"addresses", "name", "version", "package_id", "seal_id", "license_id", "tee"}  # No token.


class _Announcer(logging.Handler):
    """An enclave logs "Ready on", with its connection file last, just after it has written that."""

    def emit(self, record: logging.LogRecord) -> None:
        if str(record.msg).startswith("Ready on") and isinstance(record.args, tuple):
            from semiopen.formats.wire.connection_file import read_connection_file

            path = str(record.args[-1])
            described = read_connection_file(path).model_dump(mode="json", include=_SHOWN)
            print_json_line({"ready": True, "connection_file": path, **described})


@contextmanager
def announced(as_json: bool) -> Iterator[None]:
    logger, announcer = logging.getLogger("semiopen"), _Announcer()
    if as_json:
        logger.addHandler(announcer)
    try:
        yield
    finally:
        logger.removeHandler(announcer)
