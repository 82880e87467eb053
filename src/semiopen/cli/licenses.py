"""`semiopen license`."""

import dataclasses
import time
from typing import TYPE_CHECKING, Any

import click

import semiopen
from semiopen.cli import options
from semiopen.cli.output import json_option, moment, note, print_facts, print_json, print_table

if TYPE_CHECKING:
    from semiopen import LicenseState


def license_fields(state: "LicenseState") -> dict[str, Any]:
    return state.terms.model_dump(mode="json", exclude={"holder_key"}) | {
        "status": state.status(time.time()),
        "spent": state.spent,
        "tokens_left": state.tokens_left,
    }


def print_licenses(states: "list[LicenseState]") -> None:
    print_table(
        ["Licence", "Customer", "Package", "Expires", "Spent", "Tokens", "Status"],
        (
            [
                state.terms.license_id,
                state.terms.customer,
                f"{state.terms.name} {state.terms.version}",
                moment(state.terms.expires),
                f"{state.spent:,}",
                f"{state.terms.tokens:,}",
                state.status(time.time()),
            ]
            for state in states
        ),
    )


def _show(state: "LicenseState", as_json: bool) -> None:
    terms = state.terms
    if as_json:
        print_json(license_fields(state))
        return
    print_facts(
        {
            "Licence": terms.license_id,
            "Status": state.status(time.time()),
            "Customer": terms.customer,
            "Package": f"{terms.name} {terms.version}",
            "TEE": ", ".join(terms.tees),
            "Expires": moment(terms.expires),
            "Tokens": f"{terms.tokens:,}",
            "Lease": f"{terms.lease_tokens:,} tokens, {terms.lease_seconds:,} seconds",
        }
    )


@click.group()
def license() -> None:
    """Issue, renew, list and revoke customers' licences."""


@license.command()
@click.argument("package")
@click.option("-o", "--output", metavar="FILE", required=True, help="The customer's new file.")
@click.option("--like", metavar="LICENSE", help="Carry over this licence's terms. Its id or file.")
@click.option("--customer", help="Your name for them.")
@click.option("--expires", help="A date such as 2030-12-31, or a span: 90d.")
@click.option("--tokens", help="The whole allowance, such as 500M.")
@click.option("--tee", multiple=True, help="sev-snp, tdx or simulated.")
@click.option("--broker", metavar="URL", help="With none, the licence is for an air gap.")
@click.option("--broker-certificate", metavar="FILE", help="Its TLS certificate or private CA.")
@click.option(
    "--nonces", type=int, help="One for each request by file.  [default: 100 if no broker]"
)
@click.option("--lease-time", help="[default: 1h, or 30d with no broker]")
@click.option("--lease-tokens", help="[default: a tenth, up to 1M, or 100M with no broker]")
@click.option("--measurement", "measurements", multiple=True, help="Of your own image, in hex.")
@click.option("--chip-id", "chip_ids", multiple=True, help="A permitted chip.  [default: any]")
@click.option(
    "--tcb-floor", "tcb_floors", multiple=True, help="Such as Milan:snp=24,microcode=219."
)
@click.option(
    "--machine", "machines", metavar="FILE", multiple=True, help="From `evidence collect`."
)
@click.option("--vmpl", type=int, help="SEV-SNP's privilege level.  [default: 0]")
@click.option("--tdx-status", "tdx_statuses", multiple=True, help="[default: UpToDate]")
@click.option("--disclose-weights", is_flag=True, help="Accept that simulated gives them away.")
@options.passphrase_file
@json_option
def issue(passphrase_file: str | None, as_json: bool, **given: Any) -> None:
    """Write a licence for PACKAGE: a package's folder, its id or a seal's id.

    Needs --customer, --expires, --tokens and --tee, or else --like.
    """
    _show(semiopen.Licensing(passphrase_file=passphrase_file).issue(**given), as_json)
    if given["like"]:
        note("The old licence stays in force, and this one has an allowance of its own.")
    note("It is in this home's ledger. For a broker in another, run `semiopen keys export`.")


@license.command()
@click.argument("license_id")
@click.option("--expires", help="A later date, or a span to add: 90d.")
@click.option("--add-tokens", help="Such as 100M.")
@click.option("--add-seal", metavar="PACKAGE", help="Also cover this rekeyed package.")
@click.option("--nonces", type=int, default=0, help="Add this many, for an air gap.")
@click.option("-o", "--output", metavar="FILE", help="Also write a fresh file for the customer.")
@options.passphrase_file
@json_option
def renew(passphrase_file: str | None, as_json: bool, **given: Any) -> None:
    """Extend or top up a licence. Running enclaves learn of it at their next renewal."""
    state = semiopen.Licensing(passphrase_file=passphrase_file).renew(**given)
    _show(state, as_json)
    if state.moved_at is not None:
        note("Its ledger is a broker's: run `semiopen keys export` here, and `keys import` there.")


@license.command()
@click.argument("license_id")
@json_option
def revoke(license_id: str, as_json: bool) -> None:
    """Refuse every later request. Running enclaves stop when their leases end."""
    _show(semiopen.Licensing().revoke(license_id), as_json)


@license.command("list")
@json_option
def list_licenses(as_json: bool) -> None:
    """Show this ledger's licences and their usage."""
    states = semiopen.Licensing().licenses()
    if as_json:
        print_json({"licenses": [license_fields(state) for state in states]})
        return
    print_licenses(states)


@license.command()
@click.argument("license_id", required=False)
@json_option
def grants(license_id: str | None, as_json: bool) -> None:
    """Show the leases that this ledger has granted."""
    records = semiopen.Licensing().grants(license_id)
    if as_json:
        print_json({"grants": [dataclasses.asdict(record) for record in records]})
        return
    print_table(
        ["Time", "Licence", "Enclave", "TEE", "Lease", "Tokens", "Seconds", "Returned"],
        (
            [
                moment(record.issued_at),
                record.license_id,
                record.enclave[:12],
                record.tee,
                record.lease,
                f"{record.tokens:,}",
                f"{record.seconds:,}",
                "" if record.returned is None else f"{record.returned:,}",
            ]
            for record in records
        ),
    )
