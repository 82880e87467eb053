"""`semiopen sign`, `semiopen rekey` and `semiopen reseal`."""

from typing import TYPE_CHECKING, Any

import click

import semiopen
from semiopen.cli import options, reports
from semiopen.cli.output import json_option, note, print_facts, print_json, progress_display
from semiopen.runtime.process.hardening import forbid_memory_dumps

if TYPE_CHECKING:
    from semiopen import RekeyResult, ResealResult


def _show_move(result: "RekeyResult | ResealResult", as_json: bool) -> None:
    if as_json:
        extra = {"output": str(result.output), "old_seal_id": result.old_seal_id}
        print_json(reports.manifest_fields(result.manifest) | extra)
    else:
        facts = reports.manifest_facts(result.manifest)
        print_facts({"Folder": result.output, **facts, "Old seal id": result.old_seal_id})


@click.command()
@click.argument("package")
@options.include
@options.passphrase_file
@json_option
def sign(package: str, as_json: bool, **given: Any) -> None:
    """Sign a package again after an edit to its card or templates.

    The model card, licence texts, chat templates, tokenizer settings and generation config may
    change. Ids, keys and licences stay good.
    """
    result = semiopen.sign(package, **given)
    edits = {"changed": result.changed, "added": result.added, "removed": result.removed}
    if as_json:
        print_json(reports.manifest_fields(result.manifest) | edits | {"left_out": result.left_out})
    elif any(edits.values()):
        print_facts({kind.title(): ", ".join(names) for kind, names in edits.items() if names})
        note("Signed. Run `semiopen push` to publish it.")
    else:
        click.echo("Nothing has changed, so the signature stands.")


@click.command()
@click.argument("package")
@click.option("-o", "--output", metavar="DIR", help="A new folder.  [default: PACKAGE-rekeyed]")
@options.passphrase_file
@json_option
def rekey(package: str, as_json: bool, **given: Any) -> None:
    """Copy a package under a new seal, without its source."""
    forbid_memory_dumps()
    with progress_display() as progress:
        result = semiopen.rekey(package, progress=progress, **given)
    _show_move(result, as_json)
    note("The copy opens only with its new key: save it with `semiopen keys backup FILE`.")
    note(
        "`semiopen license renew --add-seal` moves a customer, and `keys retire` ends the old seal."
    )


@click.command()
@click.argument("finetune")
@click.argument("package")
@click.option("-o", "--output", metavar="DIR", help="Write a copy.  [default: change it in place]")
@click.option(
    "--allow-other-package", is_flag=True, help="Copy it to a package that it was not tuned on."
)
@options.vendor_key
@options.revision
@options.endpoint
@json_option
def reseal(as_json: bool, **given: Any) -> None:
    """Move a saved fine-tune to a rekeyed package's seal.

    PACKAGE is a folder or hub repo id. If this is interrupted, run it again.
    """
    _show_move(semiopen.reseal(**given), as_json)
