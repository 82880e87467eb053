"""`semiopen grant`."""

import signal
import sys

import click


@click.command(hidden=True)
@click.option("--local", "seal_id", metavar="SEAL_ID", required=True)
def grant(seal_id: str) -> None:
    """Answer one simulated enclave's request, over standard input and output."""
    from semiopen.formats.hardening import forbid_memory_dumps
    from semiopen.vendor_sdk.local_granter import grant_over_pipes

    forbid_memory_dumps()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The enclave passes on "ignore".
    sys.exit(0 if grant_over_pipes(seal_id, sys.stdin.buffer, sys.stdout.buffer) else 1)
