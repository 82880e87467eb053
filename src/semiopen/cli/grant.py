"""`semiopen grant`."""

import signal
import sys

import click

import semiopen
from semiopen.cli import options
from semiopen.cli.output import json_option, print_json


@click.command()
@click.argument("request", required=False)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    default="answer.json",
    show_default=True,
    help="Write the answer to this file.",
)
@click.option("--statement", metavar="FILE", help="Take back a stopped enclave's unused tokens.")
@click.option("--local", "seal_id", hidden=True)
@options.download
@options.passphrase_file
@options.ledger
@json_option
def grant(
    request: str | None,
    output: str,
    statement: str | None,
    seal_id: str | None,
    download: bool,
    passphrase_file: str | None,
    ledger: str | None,
    as_json: bool,
) -> None:
    """Answer the REQUEST file of an enclave behind an air gap."""
    if seal_id is not None:
        _grant_to_parent(seal_id)
    elif statement is not None and request is None:
        returned = semiopen.Licensing(ledger=ledger).settle(statement)
        if as_json:
            print_json({"returned_tokens": returned})
        else:
            click.echo(f"Returned {returned:,} tokens.")
    elif request is not None and statement is None:
        licensing = semiopen.Licensing(passphrase_file=passphrase_file, ledger=ledger)
        try:
            lease = licensing.grant(request, output, download=download)
        except semiopen.RefusalError as error:
            if as_json:
                print_json({"ok": False, "failures": [dict(each) for each in error.failures]})
            raise
        if as_json:
            print_json({"ok": True, "output": output, **dict(lease)})
        else:
            click.echo(f"Granted {lease.tokens:,} tokens for {lease.seconds:,} seconds: {output}")
    else:
        raise click.UsageError("Give a request file, or --statement FILE.")


def _grant_to_parent(seal_id: str) -> None:
    from semiopen.runtime.process.hardening import forbid_memory_dumps
    from semiopen.vendor_sdk.granting.local_granter import grant_over_pipes

    forbid_memory_dumps()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The enclave passes on "ignore".
    sys.exit(0 if grant_over_pipes(seal_id, sys.stdin.buffer, sys.stdout.buffer) else 1)
