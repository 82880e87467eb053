"""`semiopen license`."""

import dataclasses
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

import semiopen
from semiopen.cli import options
from semiopen.cli.output import json_option, moment, note, print_facts, print_json, print_table
from semiopen.cli.usage import usage as usage_command

if TYPE_CHECKING:
    from semiopen import LicenseState, LicenseUsage


_USAGE_FIELDS = ("used_tokens", "leased_tokens", "lost_tokens")


def license_fields(state: "LicenseState") -> dict[str, Any]:
    terms = state.terms
    return terms.model_dump(mode="json", exclude={"holder_key", "more_brokers"}) | {
        "brokers": [each.model_dump(mode="json") for each in terms.brokers],
        "tokens": None if terms.is_unlimited else terms.tokens,
        "status": state.status(time.time()),
        "spent": state.spent,
        "tokens_left": None if terms.is_unlimited else state.tokens_left,
    }


def _tokens(count: int, state: "LicenseState") -> str:
    return "unlimited" if state.terms.is_unlimited else f"{count:,}"


def print_licenses(
    states: "list[LicenseState]", usages: "Mapping[str, LicenseUsage] | None" = None
) -> None:
    def row(state: "LicenseState") -> list[str]:
        terms = state.terms
        usage = usages[terms.license_id] if usages else None
        counts = [getattr(usage, name) for name in _USAGE_FIELDS] if usage else []
        return [
            terms.license_id,
            terms.customer,
            f"{terms.name} {terms.version}",
            moment(terms.expires),
            *(f"{count:,}" for count in counts),
            _tokens((usage or state).tokens_left or 0, state),
            _tokens(terms.tokens, state),
            state.status(time.time()),
        ]

    counted = [] if usages is None else ["Used", "Leased", "Lost"]
    print_table(
        ["Licence", "Customer", "Package", "Expires", *counted, "Left", "Tokens", "Status"],
        map(row, states),
    )


def _usage_fields(usage: "LicenseUsage") -> dict[str, Any]:
    """All from one reading of the ledger, so that they add up while a broker is granting."""
    counts = {name: getattr(usage, name) for name in _USAGE_FIELDS}
    return counts | {"spent": sum(counts.values()), "tokens_left": usage.tokens_left}


def _show(state: "LicenseState", as_json: bool) -> None:
    terms = state.terms
    if as_json:
        print_json(license_fields(state))
        return
    policy = terms.hardware
    hardware = policy and {
        "Measurements": len(policy.measurements),
        "Products": ", ".join(policy.tcb_floors) or "any",
        "Chips": len(policy.chip_ids) or "any",
    }
    print_facts(
        {
            "Licence": terms.license_id,
            "Status": state.status(time.time()),
            "Customer": terms.customer,
            "Package": f"{terms.name} {terms.version}",
            "TEE": ", ".join(terms.tees),
            **(hardware or {}),
            "Expires": moment(terms.expires),
            "Tokens": _tokens(terms.tokens, state),
            "Lease": f"up to {terms.lease_tokens:,} tokens, {terms.lease_seconds:,} seconds",
            "Brokers": ", ".join(each.url for each in terms.brokers) or "none",
        }
    )


_rtmr0 = click.option(
    "--rtmr0",
    metavar="HEX",
    multiple=True,
    help="For TDX, the image has this RTMR 0, which `enclave probe` printed on your own host.",
)
_broker_certificate = click.option(
    "--broker-certificate",
    metavar="FILE",
    multiple=True,
    help="Pin this TLS certificate or private CA. Give one for all brokers, or one for each.",
)
_allow_milan = click.option(
    "--allow-milan",
    is_flag=True,
    help="Apply the strict policy with Milan, whose reports can reportedly be forged.",
)


@click.group(commands=[usage_command])
def license() -> None:
    """Issue, renew, list and revoke customers' licences.

    A LICENSE is an id, 4 or more of its first digits, or a customer's name.
    """


@license.command()
@click.argument("package")
@click.option(
    "-o", "--output", metavar="FILE", required=True, help="Write the licence to this new file."
)
@click.option(
    "--like", metavar="LICENSE", help="Carry over the terms of this licence, or licence file."
)
@click.option("--customer", help="This is your name for the customer, who can read it.")
@click.option("--expires", help="End on a date such as 2030-12-31, or after a span: 90d.")
@click.option("--tokens", help="Allow this many tokens in all, such as 500M, or unlimited.")
@click.option(
    "--image",
    metavar="DIR",
    multiple=True,
    help="Permit this image, which you built with `enclave image`.",
)
@click.option(
    "--tee",
    multiple=True,
    help="Permit this hardware: sev-snp, tdx or simulated.  [default with --image: that of the "
    "machines, or else sev-snp, and tdx too with --rtmr0]",
)
@_rtmr0
@click.option(
    "--strict/--no-strict",
    default=None,
    help="Apply semiopen's firmware floors, and leave Milan out.  [default: strict with --image]",
)
@_allow_milan
@click.option(
    "--forbid-smt/--allow-smt",
    default=None,
    help="Require an SEV-SNP host to run one thread on each core.  [default: allow]",
)
@click.option(
    "--broker",
    metavar="URL",
    multiple=True,
    help="Enclaves ask for leases here. May be repeated. With none, they ask by file.",
)
@_broker_certificate
@click.option(
    "--nonces", type=int, help="Allow this many requests by file.  [default: 100 if no broker]"
)
@click.option("--lease-time", help="A lease lasts this long.  [default: 1h, or 30d with no broker]")
@click.option(
    "--lease-tokens",
    help="A lease holds at most this many.  [default: a tenth, up to 1M, or 100M with no broker]",
)
@click.option(
    "--measurement",
    "measurements",
    multiple=True,
    help="Permit another image of yours, with this digest in hex.",
)
@click.option("--chip-id", "chip_ids", multiple=True, help="Permit this chip.  [default: any]")
@click.option(
    "--tcb-floor",
    "tcb_floors",
    multiple=True,
    help="Require this firmware or later, such as Genoa:snp=28.",
)
@click.option(
    "--machine",
    "machines",
    metavar="FILE",
    multiple=True,
    help="Permit the machine in this machine file, request, report or quote.",
)
@click.option("--vmpl", type=int, help="Require this SEV-SNP privilege level.  [default: 0]")
@click.option(
    "--tdx-status", "tdx_statuses", multiple=True, help="Permit this TDX status besides UpToDate."
)
@click.option(
    "--disclose-weights",
    is_flag=True,
    help="Accept that a simulated enclave gives the sealed weights away.",
)
@options.passphrase_file
@options.ledger
@json_option
def issue(passphrase_file: str | None, ledger: str | None, as_json: bool, **given: Any) -> None:
    """Write a licence for PACKAGE: a package's folder, its id or a seal's id.

    It needs --customer, --expires, --tokens, and --image or --tee; or else --like.
    """
    _show(
        semiopen.Licensing(passphrase_file=passphrase_file, ledger=ledger).issue(**given), as_json
    )
    if given["like"]:
        note("The old licence stays in force, and this one has an allowance of its own.")
    note("For a broker with a ledger of its own, run `semiopen broker sync` or `keys export`.")


@license.command()
@click.argument("license_id", metavar="LICENSE")
@click.option("--expires", help="End on this later date, or add a span: 90d.")
@click.option("--add-tokens", help="Add this many to the allowance, such as 100M.")
@click.option("--tokens", help="Raise the whole allowance to this many, or to unlimited.")
@click.option("--add-seal", metavar="PACKAGE", help="Also cover this rekeyed package.")
@click.option("--nonces", type=int, default=0, help="Allow this many more requests by file.")
@click.option(
    "--image",
    metavar="DIR",
    multiple=True,
    help="Permit this image in place of all those that the licence lists.",
)
@_rtmr0
@click.option("--strict", is_flag=True, help="Raise the firmware's floors to the strict policy's.")
@_allow_milan
@click.option(
    "--tcb-floor",
    "tcb_floors",
    multiple=True,
    help="Raise a floor to this level, such as Genoa:snp=30.",
)
@click.option(
    "--broker",
    metavar="URL",
    multiple=True,
    help="Name this broker in place of all those that the licence names. May be repeated.",
)
@_broker_certificate
@click.option("--lease-time", help="Later leases last this long.")
@click.option("--lease-tokens", help="Later leases hold at most this many tokens.")
@click.option("--again", is_flag=True, help="Add the span even if this looks like a retry.")
@click.option("-o", "--output", metavar="FILE", help="Also write a fresh file for the customer.")
@options.passphrase_file
@options.ledger
@json_option
def renew(passphrase_file: str | None, ledger: str | None, as_json: bool, **given: Any) -> None:
    """Extend LICENSE, top it up, change its brokers or image, or raise its floors.

    Running enclaves learn of it with their next lease. A renewal by a span is safe to retry:
    it is not made twice within an hour, unless you give --again. A top-up alone always adds.
    """
    state = semiopen.Licensing(passphrase_file=passphrase_file, ledger=ledger).renew(**given)
    _show(state, as_json)
    if given["image"] and given["output"] is None:
        note("The customer's own checks still go by the old image. -o writes them a fresh file.")
    if given["broker"] or given["broker_certificate"]:
        note("An enclave asks the old brokers until the customer saves the new file over the old.")
    if state.moved_at is not None:
        note("Its ledger is a broker's: run `semiopen broker sync`, or `keys export`.")


@license.command()
@click.argument("license_id", metavar="LICENSE")
@options.ledger
@json_option
def revoke(license_id: str, ledger: str | None, as_json: bool) -> None:
    """Refuse every later request. Running enclaves stop when their leases end."""
    _show(semiopen.Licensing(ledger=ledger).revoke(license_id), as_json)


@license.command("list")
@options.ledger
@json_option
def list_licenses(ledger: str | None, as_json: bool) -> None:
    """Show this ledger's licences and their usage, and warn of those near their end."""
    licensing = semiopen.Licensing(ledger=ledger)
    states, notices = licensing.licenses(), licensing.notices()
    usages = {usage.license_id: usage for usage in licensing.usage()}
    if as_json:
        listed = [
            license_fields(state) | _usage_fields(usages[state.terms.license_id])
            for state in states
        ]
        print_json({"licenses": listed, "notices": list(map(dataclasses.asdict, notices))})
    else:
        print_licenses(states, usages)
    for notice in notices:
        note(f"Warning: {notice.message}")


@license.command()
@click.argument("license_id", metavar="[LICENSE]", required=False)
@options.ledger
@json_option
def grants(license_id: str | None, ledger: str | None, as_json: bool) -> None:
    """Show the leases that this ledger has granted, to LICENSE or to all."""
    records = semiopen.Licensing(ledger=ledger).grants(license_id)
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
