"""`semiopen ledger`."""

import click

import semiopen
from semiopen.cli import options
from semiopen.cli.output import json_option, note, print_json


@click.group()
def ledger() -> None:
    """Look after the database of licences and their usage."""


@ledger.command()
@click.argument("destination")
@options.ledger
@json_option
def move(destination: str, ledger: str | None, as_json: bool) -> None:
    """Move the whole ledger to DESTINATION, and close it where it was.

    DESTINATION is the URL of an empty PostgreSQL database, or `home` for the home's SQLite file.
    """
    count = semiopen.move_ledger(destination, ledger=ledger)
    if as_json:
        print_json({"licenses": count})
    else:
        click.echo(f"Licences moved: {count}")
    note("Set SEMIOPEN_LEDGER to the new place, and restart each broker.")
