"""`semiopen broker init`, `sync`, `list` and `forget`."""

from dataclasses import asdict
from typing import Any

import click

import semiopen
from semiopen.cli import options
from semiopen.cli.output import json_option, note, print_json, print_table
from semiopen.runtime.process.console import one_line

home_options = options.together(options.passphrase_file, options.ledger, json_option)

_MAX_NOTES = 10


def administration(passphrase_file: str | None, ledger: str | None) -> "semiopen.Administration":
    return semiopen.Administration(passphrase_file=passphrase_file, ledger=ledger)


def note_left_out(left_out: list["semiopen.LeftOut"]) -> None:
    for each in left_out[:_MAX_NOTES]:
        note(f"Error: {each}")
    if len(left_out) > _MAX_NOTES:
        note(f"Error: {len(left_out) - _MAX_NOTES} more were left out. --json lists them all.")


@click.command("init")
@click.option(
    "--vendor-key", metavar="FILE", help="The root to obey.  [default: the one that the home knows]"
)
@click.option("--replace-key", is_flag=True, help="Make a new key, and retire the old one.")
@home_options
def init_broker(
    passphrase_file: str | None, ledger: str | None, as_json: bool, **given: Any
) -> None:
    """On a broker: let the builder sync it, and print its fingerprint."""
    fingerprint = administration(passphrase_file, ledger).init_broker(**given)
    if as_json:
        print_json({"fingerprint": fingerprint})
        return
    click.echo(fingerprint)
    note("On the builder, give this as `semiopen broker sync URL --fingerprint FINGERPRINT`.")


@click.command()
@click.argument("url", required=False)
@click.option("--fingerprint", help="What `broker init` printed. The first sync needs it.")
@click.option("--certificate", metavar="FILE", help="The broker's TLS certificate or private CA.")
@click.option(
    "--alias",
    "aliases",
    metavar="URL",
    multiple=True,
    help="Licences name the broker by this URL too. May be repeated.",
)
@click.option("--reopen", is_flag=True, help="Its licences' ledger was lost: send them again.")
@home_options
def sync(passphrase_file: str | None, ledger: str | None, as_json: bool, **given: Any) -> None:
    """On the builder: send keys and licences to every broker, or to URL, and fetch usage."""
    results = administration(passphrase_file, ledger).sync(**options.chosen(given))
    is_ok = all(result.ok for result in results)
    if as_json:
        print_json({"ok": is_ok, "brokers": list(map(_as_fields, results))})
    for result in results:
        if not as_json:
            click.echo(one_line(f"{result.url}: {_summary(result)}"))
        note_left_out(result.left_out)
        if result.error:
            note(f"Error: {result.error.message}")
            if result.error.hint:
                note(f"Hint: {result.error.hint}")
    if not is_ok:
        raise click.exceptions.Exit(1)


def _as_fields(result: "semiopen.SyncResult") -> dict[str, Any]:
    left_out, error = list(map(asdict, result.left_out)), result.error and str(result.error)
    return vars(result) | {"left_out": left_out, "error": error, "ok": result.ok}


def _summary(result: "semiopen.SyncResult") -> str:
    if result.error:
        return "failed."
    return (
        f"{'incomplete' if result.left_out else 'in step'}. Licences: {result.licenses:,}. "
        f"Sent: licences {result.licenses_sent:,}, keys {result.keys_sent:,}, "
        f"retirements {result.retirements_sent:,}."
    )


@click.command("list")
@options.ledger
@json_option
def list_brokers(ledger: str | None, as_json: bool) -> None:
    """On the builder: show the brokers that it syncs."""
    brokers = administration(None, ledger).brokers()
    if as_json:
        print_json({"brokers": list(map(asdict, brokers))})
    elif brokers:
        rows = [[b.url, b.fingerprint, b.ledger, " ".join(b.aliases)] for b in brokers]
        print_table(["URL", "Fingerprint", "Ledger", "Aliases"], rows)
    else:
        note("No broker is known. `semiopen broker sync URL --fingerprint FINGERPRINT` adds one.")


@click.command()
@click.argument("url")
@home_options
def forget(url: str, passphrase_file: str | None, ledger: str | None, as_json: bool) -> None:
    """On the builder: stop syncing the broker at URL. It keeps what it has been sent."""
    brokers = administration(passphrase_file, ledger).forget_broker(url)
    if as_json:
        print_json({"brokers": list(map(asdict, brokers))})
    else:
        click.echo(
            f"Forgot {brokers[0].url}. It goes on granting its licences until it is stopped."
        )
