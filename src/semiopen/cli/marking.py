"""`semiopen mark` and `semiopen trace`."""

import dataclasses
from typing import TYPE_CHECKING, Any

import click

import semiopen
from semiopen.cli import options, reports
from semiopen.cli.output import (
    json_option,
    note,
    print_facts,
    print_json,
    print_table,
    progress_display,
)
from semiopen.runtime.process.hardening import forbid_memory_dumps

if TYPE_CHECKING:
    from semiopen import TraceResult


@click.command()
@click.argument("package")
@click.option("--customer", required=True, metavar="NAME", help="As in their licence.")
@click.option("-o", "--output", metavar="DIR", help="A new folder.  [default: PACKAGE-NAME]")
@options.passphrase_file
@json_option
def mark(package: str, as_json: bool, **given: Any) -> None:
    """Write one customer's copy of a package, with a mark in its open layers.

    Keep PACKAGE itself from all customers. `trace` needs it.
    """
    forbid_memory_dumps()
    with progress_display() as progress:
        result = semiopen.mark(package, progress=progress, **given)
    if as_json:
        extra = {"customer": result.customer, "marked_layers": result.layers}
        print_json(
            reports.manifest_fields(result.manifest) | extra | {"output": str(result.output)}
        )
    else:
        facts = reports.manifest_facts(result.manifest)
        print_facts({"Folder": result.output, "Marked for": result.customer, **facts})
    note("The copy's key and its mark are only in this home: run `semiopen keys backup FILE`.")


@click.command()
@click.argument("suspect")
@click.argument("package")
@click.option("--base", metavar="MODEL", help="The model that yours was tuned from, if any.")
@options.revision
@options.endpoint
@options.passphrase_file
@json_option
def trace(suspect: str, package: str, as_json: bool, **given: Any) -> None:
    """Find whose marked copy leaked weights came from.

    SUSPECT is a folder, a hub repo id, or a file such as a GGUF. PACKAGE is the unmarked package.
    """
    forbid_memory_dumps()
    with progress_display() as progress:
        result = semiopen.trace(suspect, package, progress=progress, **given)
    if as_json:
        print_json(dataclasses.asdict(result))
        return
    more = f" and {len(result.files) - 1} more" * (len(result.files) > 1)
    facts = {
        "Files read": result.files[0] + more,
        "Layers used": ", ".join(map(str, result.layers)) or "none",
        "Descends from this model": _descent(result),
        "Customers named": f"{len(result.matches) or 'none'} of {result.customers}",
    }
    print_facts(facts)
    if result.matches:
        click.echo()
        rows = [(m.customer, f"{m.z:.1f}", f"{m.false_match_bound:.1e}") for m in result.matches]
        print_table(["Customer", "z", "Chance of a false match, at most"], rows)


def _descent(result: "TraceResult") -> str:
    if result.distance is None:
        part = "its matrices" if result.descends is False else "the matrices that could be read"
        return f"no sign of it, since none of {part} matches"
    verdict = {
        True: "yes",
        False: "no, it is nearer to the base",
        None: "it is akin, but may only share an ancestor, which --base can settle",
    }[result.descends]
    return f"{verdict} (the weights differ by {result.distance:.2%})"
