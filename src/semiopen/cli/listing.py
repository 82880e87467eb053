"""`semiopen list`."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

import semiopen
from semiopen.cli import options
from semiopen.cli.licenses import license_fields, print_licenses
from semiopen.cli.output import day, json_option, print_json, print_table
from semiopen.cli.reports import percent

if TYPE_CHECKING:
    from semiopen import Listing


@click.command("list")
@options.ledger
@json_option
def list_packages(ledger: str | None, as_json: bool) -> None:
    """Show this home's packages, seals, audits and licences."""
    listing = semiopen.list_packages(ledger=ledger)
    if as_json:
        packages = [
            dataclasses.asdict(each) | {"audit": each.audit and each.audit.model_dump(mode="json")}
            for each in listing.packages
        ]
        print_json(
            {
                "packages": packages,
                "audits": list(map(dataclasses.asdict, listing.audits)),
                "licenses": list(map(license_fields, listing.licenses)),
            }
        )
        return
    if listing.packages:
        print_table(["Package", "Package id", "Layers", "Audit"], _package_rows(listing))
        click.echo()
        headings = ["Seal id", "Package", "Made", "State", "Marked for", "Pushed"]
        print_table(headings, _seal_rows(listing))
    else:
        click.echo("This home has no packages. `semiopen pack` makes one.")
    if listing.audits:
        click.echo()
        print_table(
            ["Audited", "Sealed", "Date", "Rebuilt", "Attack", "Query tokens", "Report"],
            (
                [
                    audit.source,
                    audit.deployment,
                    day(audit.audited_at),
                    percent(audit.ratio),
                    audit.attack,
                    f"{audit.query_tokens:,}",
                    audit.report,
                ]
                for audit in listing.audits
            ),
        )
    if listing.licenses:
        click.echo()
        print_licenses(listing.licenses)


def _package_rows(listing: "Listing") -> Iterator[list[object]]:
    for package in listing.packages:
        audit = "none"
        if known := package.known_recovery:
            audit = f"{known.attack} rebuilt {percent(known.recovery)}"
            audit += f" ({known.measure})" * (known.measure != "ratio")
            audit += f" at depth {known.layers}" * (known.layers != package.layers)
        yield [f"{package.name} {package.version}", package.package_id, package.layers, audit]


def _seal_rows(listing: "Listing") -> Iterator[list[object]]:
    for package in listing.packages:
        for seal in package.seals:
            yield [
                seal.seal_id,
                f"{package.name} {package.version}",
                day(seal.created),
                "in use" if seal.retired_at is None else f"retired {day(seal.retired_at)}",
                seal.marked_for or "",
                ", ".join(f"{push.url}@{push.revision}" for push in seal.pushes),
            ]
