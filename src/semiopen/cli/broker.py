"""`semiopen broker`."""

from typing import Any

import click

import semiopen
from semiopen.cli import administration, options, readiness
from semiopen.runtime.process.console import until_stopped


@click.group(
    commands=[
        administration.init_broker,
        administration.sync,
        administration.list_brokers,
        administration.forget,
    ]
)
def broker() -> None:
    """Release keys to licensed enclaves over HTTP, and keep such servers up to date."""


@broker.command("serve")
@click.option("--host", help="[default: 127.0.0.1]")
@click.option("--port", type=click.IntRange(0, 65_535), help="0 picks one.  [default: 8750]")
@click.option("--tls-certificate", metavar="FILE", help="PEM, with any chain after it.")
@click.option("--tls-key", metavar="FILE", help="PEM, unless it is in the certificate's file.")
@options.download
@click.option("--max-requests-per-second", type=click.IntRange(1), help="[default: 200 an address]")
@options.metrics
@options.passphrase_file
@options.ledger
@readiness.json_option
def serve_broker(as_json: bool, **given: Any) -> None:
    """Serve this home's keys and ledger."""
    with until_stopped(), readiness.announced(as_json, readiness.of_broker):
        semiopen.serve_broker(**options.chosen(given))
