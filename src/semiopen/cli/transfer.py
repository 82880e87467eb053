"""`semiopen keys export` and `keys import`."""

from dataclasses import asdict
from typing import Any

import click

from semiopen.cli.administration import administration, home_options, note_left_out
from semiopen.cli.output import note, print_json

_export_passphrase_file = click.option(
    "--export-passphrase-file", metavar="FILE", help="This file holds the export's passphrase."
)


@click.command("export")
@click.argument("package")
@click.option(
    "-o", "--output", metavar="FILE", required=True, help="Write the export to this new file."
)
@click.option("--air-gapped", is_flag=True, help="Also move licences that name no broker.")
@_export_passphrase_file
@home_options
def export_keys(
    passphrase_file: str | None, ledger: str | None, as_json: bool, **given: Any
) -> None:
    """Move PACKAGE's keys and licences to a broker by file. The root key stays here."""
    result = administration(passphrase_file, ledger).export_keys(**given)
    if as_json:
        print_json(asdict(result) | {"output": str(result.output)})
    else:
        click.echo(f"Licences exported: {len(result.licenses)}")
    if result.moved:
        note("Run `semiopen keys import` in one ledger only. Grant and revoke there from now on.")
    if given["export_passphrase_file"] is None:
        note(f"Warning: {result.output} has no passphrase: whoever reads it can open the package.")


@click.command("import")
@click.argument("file")
@_export_passphrase_file
@click.option("--reopen", is_flag=True, help="Also take licences whose ledger was lost.")
@home_options
def import_keys(
    passphrase_file: str | None, ledger: str | None, as_json: bool, **given: Any
) -> None:
    """Merge an export FILE into this broker's home. The broker need not stop."""
    result = administration(passphrase_file, ledger).import_keys(**given)
    if as_json:
        print_json({"ok": not result.left_out, **asdict(result)})
    else:
        click.echo(f"Licences imported: {len(result.licenses)}")
    note_left_out(result.left_out)
    if result.left_out:
        raise click.exceptions.Exit(1)
