"""`semiopen doctor`."""

import dataclasses
from typing import Any

import click

import semiopen
from semiopen.cli import options
from semiopen.cli.output import json_option, print_findings, print_json


@click.command()
@click.argument("package", required=False)
@click.option("--license", metavar="FILE", help="[default: SEMIOPEN_LICENSE]")
@click.option(
    "--enclave",
    metavar="FILE",
    multiple=True,
    help="A connection file.  [default: SEMIOPEN_ENCLAVE]",
)
@options.broker
@options.vendor_key
@options.allow_derived
@options.revision
@options.endpoint
@json_option
def doctor(as_json: bool, **given: Any) -> None:
    """Find what is wrong with a package, licence, enclave or TEE.

    It spends no tokens, and exits with 1 if it finds a problem.
    """
    diagnosis = semiopen.doctor(**options.chosen(given))
    if as_json:
        print_json({"ok": diagnosis.ok, **dataclasses.asdict(diagnosis)})
    else:
        print_findings(diagnosis.findings)
    if not diagnosis.ok:
        raise click.exceptions.Exit(1)
