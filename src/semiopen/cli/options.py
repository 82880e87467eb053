"""Options that several commands share."""

from collections.abc import Callable
from typing import Any

import click

_Decorator = Callable[[Any], Any]


def together(*decorators: _Decorator) -> _Decorator:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def chosen(given: dict[str, Any]) -> dict[str, Any]:
    """Only the options that were typed, so that each default stays in the Python function."""
    return {name: value for name, value in given.items() if value is not None and value != ()}


revision = click.option("--revision", help="Branch, tag or commit of a hub repo.")
device = click.option("--device", help="Such as cpu or cuda:0.  [default: a GPU if there is one]")
vendor_key = click.option(
    "--vendor-key", metavar="FILE", help="The vendor's public key, which must have signed it."
)
allow_derived = click.option(
    "--allow-derived", is_flag=True, help="Accept a fine-tune that someone else saved."
)
allow_fewer_layers = click.option(
    "--allow-fewer-layers", is_flag=True, help="Seal fewer layers than an earlier version did."
)
passphrase_file = click.option(
    "--passphrase-file", metavar="FILE", help="Read the key store's passphrase from this file."
)
ledger = click.option(
    "--ledger",
    metavar="URL",
    help="The ledger is in this PostgreSQL database.  [default: SEMIOPEN_LEDGER, or in the home]",
)
download = click.option(
    "--download/--no-download",
    default=True,
    show_default=True,
    help="Fetch AMD's and Intel's certificates when they are needed.",
)
endpoint = click.option(
    "--endpoint", metavar="URL", help="The hub.  [default: HF_ENDPOINT, or huggingface.co]"
)
source_options = together(
    device,
    click.option("--base", metavar="MODEL", help="For an adapter.  [default: the one it names]"),
    revision,
    endpoint,
    click.option("--offline", "local_files_only", is_flag=True, help="Use only the cache."),
    click.option("--trust-remote-code", is_flag=True, help="Run the source's own tokenizer, once."),
)
include = click.option(
    "--include",
    metavar="PATTERN",
    multiple=True,
    help="Also sign and ship the files that match, but never weights. May be repeated.",
)
connection = together(
    click.option(
        "--connection-file", metavar="FILE", help="Where to write it.  [default: enclave.json]"
    ),
    click.option(
        "--access-token-file",
        metavar="FILE",
        help="Take the clients' access token from it.  [default: the last run's, or a new one]",
    ),
)
advertise = click.option(
    "--advertise", metavar="ADDRESS", multiple=True, help="Where clients reach it, if elsewhere."
)
broker = click.option("--broker", metavar="URL", help="In place of the licence's.")
metrics = click.option("--metrics", metavar="ADDRESS", help="Serve /health and /metrics here.")
