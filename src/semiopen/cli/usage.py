"""`semiopen license usage`."""

import csv
import dataclasses
import io
import re
from typing import TYPE_CHECKING

import click

import semiopen
from semiopen.cli import options
from semiopen.cli.output import json_option, note, print_json, print_table

if TYPE_CHECKING:
    from semiopen import LicenseUsage

_UNLIMITED = "unlimited"
# The words that an English spreadsheet finds in a number, a truth value, a time or a date.
_WORD_OF_A_VALUE = re.compile(
    "e|t|true|false|[ap]m?|jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?"
    "|sep(t|tember)?|oct(ober)?|nov(ember)?|dec(ember)?"
)


@click.command()
@click.argument("name", metavar="[CUSTOMER_OR_LICENSE]", required=False)
@click.option("--from", "start", metavar="DAY", help="Count from this day or moment, in UTC.")
@click.option("--to", "end", metavar="DAY", help="Count to the end of this day, or to this moment.")
@options.ledger
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print the result for a spreadsheet.")
def usage(
    name: str | None,
    start: str | None,
    end: str | None,
    ledger: str | None,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Show how many tokens each licence has used, holds on lease, has lost and has left."""
    if as_json and as_csv:
        raise click.UsageError("Give --json or --csv, not both.")
    found = semiopen.Licensing(ledger=ledger).usage(name, start=start, end=end)
    if as_json:
        print_json({"from": start, "to": end, "licenses": list(map(dataclasses.asdict, found))})
    elif as_csv:
        # With the mark, Excel reads it as UTF-8.
        click.echo(_as_csv(found).encode("utf-8-sig"), nl=False)
    else:
        print_table(
            ["Licence", "Customer", "Package", "Used", "Leased", "Lost", "Left", "Status"],
            map(_table_row, found),
        )
    if any(each.status == "moved" for each in found):
        note("A moved licence's figures are as of the last `semiopen broker sync`.")


def _table_row(usage: "LicenseUsage") -> list[str]:
    counts = usage.used_tokens, usage.leased_tokens, usage.lost_tokens, usage.tokens_left
    return [
        usage.license_id,
        usage.customer,
        f"{usage.name} {usage.version}",
        *(_UNLIMITED if count is None else f"{count:,}" for count in counts),
        usage.status,
    ]


def _as_csv(found: "list[LicenseUsage]") -> str:
    text = io.StringIO()
    # Quoted, so that a spreadsheet which splits at semicolons finds no formula inside a name.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    text.write(",".join(field.name for field in dataclasses.fields(semiopen.LicenseUsage)) + "\r\n")
    writer.writerows(map(_cell, dataclasses.astuple(usage)) for usage in found)
    return text.getvalue()


def _cell(value: str | int | None) -> str | int:
    """A spreadsheet takes text that opens with a sign for a formula, and `007` for a number."""
    if not isinstance(value, str):
        return _UNLIMITED if value is None else value
    return value if _stays_text(value) else f"'{value}"


def _stays_text(text: str) -> bool:
    words = re.findall(r"[^\W\d_]+", text.lower())
    return text[0].isalnum() and not all(map(_WORD_OF_A_VALUE.fullmatch, words))
