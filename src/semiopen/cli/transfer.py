"""`semiopen keys export` and `keys import`."""

from typing import Any

import click

import semiopen
from semiopen.cli import options
from semiopen.cli.output import note

_export_passphrase_file = click.option(
    "--export-passphrase-file", metavar="FILE", help="This file holds the export's passphrase."
)


@click.command("export")
@click.argument("package")
@click.option(
    "-o", "--output", metavar="FILE", required=True, help="Write the export to this new file."
)
@options.passphrase_file
@_export_passphrase_file
def export_keys(
    package: str, output: str, passphrase_file: str | None, export_passphrase_file: str | None
) -> None:
    """Move PACKAGE's keys and licences to a broker. The root key stays here."""
    licensing = semiopen.Licensing(passphrase_file=passphrase_file)
    count = licensing.export_keys(package, output, export_passphrase_file=export_passphrase_file)
    click.echo(f"Licences exported: {count}")
    note("Run `semiopen keys import` on one broker only. Grant and revoke there from now on.")
    if export_passphrase_file is None:
        note(f"Warning: {output} has no passphrase: whoever reads it can open the package.")


@click.command("import")
@click.argument("file")
@options.passphrase_file
@_export_passphrase_file
@click.option("--reopen", is_flag=True, help="Also take licences whose ledger was lost.")
def import_keys(passphrase_file: str | None, **given: Any) -> None:
    """Merge an export FILE into this broker's home. The broker need not stop."""
    count = semiopen.Licensing(passphrase_file=passphrase_file).import_keys(**given)
    click.echo(f"Licences imported: {count}")
