"""`semiopen select` and `semiopen pack`."""

import dataclasses
import os
from typing import Any

import click

import semiopen
from semiopen.cli import options, reports
from semiopen.cli.auditing import attack_options
from semiopen.cli.output import json_option, note, print_facts, print_json, progress_display

_solid_options = options.together(
    click.argument("source"),
    click.option(
        "--epsilon",
        type=float,
        help="How far below a random model's loss DD may stay.  [default: 0.05]",
    ),
    click.option(
        "--data",
        metavar="FILE",
        multiple=True,
        help="Text to score, as .txt, JSON, JSON Lines, CSV or TSV. May be repeated.",
    ),
    click.option("--exact", is_flag=True, help="Score every sample; never stop early."),
    click.option(
        "--max-samples",
        type=int,
        help="Seal more if a depth is unsettled after this many.  [default: 512]",
    ),
    options.source_options,
    json_option,
)


def _source_facts(found: "semiopen.PackPlan | semiopen.PackResult") -> dict[str, str]:
    facts = {"Merged into": found.base} if found.base else {}
    return facts | ({"Text only": f"leaves out {', '.join(found.towers)}"} if found.towers else {})


def _show_plan(source: str, given: dict[str, Any], as_json: bool) -> None:
    from semiopen.formats.files import size_in_words as size

    wanted = (
        "output",
        "include",
        "layers",
        "onnx",
        "base",
        "trust_remote_code",
        "revision",
        "endpoint",
        "local_files_only",
    )
    plan = semiopen.plan_pack(
        source, **{k: v for k, v in options.chosen(given).items() if k in wanted}
    )
    if as_json:
        print_json({**dataclasses.asdict(plan), "output": str(plan.output)})
        return
    facts = {
        "Model": f"{plan.parameters:,} parameters in {plan.total_layers} layers ({plan.layout})",
        **_source_facts(plan),
        "Weights": f"{size(plan.weight_bytes)}, of which {size(plan.download_bytes)} to download",
        "Sealed shard": f"{size(plan.sealed_bytes)} at depth {plan.layers}",
        "Package": f"{size(plan.package_bytes)} in {plan.output}; {size(plan.free_bytes)} free",
        "Memory to pack": f"about {size(plan.pack_memory_bytes)}",
    }
    if given["layers"] is None:
        facts["Memory for SOLID"] = f"about {size(plan.solid_memory_bytes)}"
    print_facts(facts)
    if not plan.weights_checked:
        note("Only the config was checked. `pack` may still refuse the model once it has run it.")


@click.command()
@_solid_options
def select(source: str, as_json: bool, **given: Any) -> None:
    """Show how many bottom layers SOLID would seal, and what a table keeps.

    SOURCE is a model or a LoRA adapter, as a folder or hub repo id. Exits with 1 when no depth
    qualifies. Under torchrun, the processes share the samples out.
    """
    with progress_display() as progress:
        selection = semiopen.select(source, progress=progress, **options.chosen(given))
    if os.environ.get("RANK", "0") != "0":
        return  # Even with no depth: a failure here would have torchrun kill rank 0 as it prints.
    if as_json:
        print_json(reports.selection_fields(selection))
    else:
        reports.print_selection(selection)
        if selection.layers is not None:
            click.echo(f"Layers to seal: {selection.layers}")
    note("DD is a proxy for protection, not a measure of it. This choice is unaudited.")
    if selection.layers is None:
        raise semiopen.NoDepthError(selection)


@click.command()
@_solid_options
@click.option("--layers", type=int, help="Seal this many layers, in place of SOLID's choice.")
@click.option("-o", "--output", metavar="DIR", help="[default: SOURCE's name + -semiopen]")
@click.option("--overwrite", is_flag=True, help="Replace a package that is at the output.")
@options.allow_fewer_layers
@click.option("--name", help="Your name for the model.  [default: SOURCE's]")
@click.option("--version", help="Your label for this release.  [default: the revision, or 1]")
@click.option("--signer", metavar="FINGERPRINT", help="Fail unless this root key signs.")
@click.option(
    "--onnx",
    is_flag=True,
    default=None,
    help="Also seal an ONNX graph, for an enclave without torch.",
)
@options.include
@click.option("--dry-run", is_flag=True, help="Show sizes and needs; fetch no weights.")
@options.passphrase_file
@attack_options
def pack(source: str, dry_run: bool, as_json: bool, **given: Any) -> None:
    """Seal a model's bottom layers and write a signed package.

    SOURCE is a model or a LoRA adapter, as a folder or hub repo id. With --max-recovery, an audit
    chooses the depth, and the options from --attack on are for that.
    """
    if os.environ.get("WORLD_SIZE", "1") not in ("", "0", "1"):
        raise semiopen.SemiOpenError(
            "pack runs in one process.",
            "Run `semiopen select` in several and give pack its answer as --layers, or run "
            "`semiopen audit` in several, into OUTPUT-audit, and pack will reuse it.",
        )
    if dry_run:
        _show_plan(source, given, as_json)
        return
    try:
        with progress_display() as progress:
            result = semiopen.pack(source, progress=progress, **options.chosen(given))
    except semiopen.NoDepthError as error:
        if as_json:
            fields = reports.selection_fields(error.selection)
            print_json({"output": None, "layers": None, "selection": fields})
        else:
            reports.print_selection(error.selection)
        raise
    manifest, checked, known = result.manifest, result.selection, result.known_recovery
    if as_json:
        extra = {
            "output": str(result.output),
            "signer_is_new": result.signer_is_new,
            "left_out": result.left_out,
            "towers": result.towers,
            "base": result.base,
            "selection": checked and reports.selection_fields(checked),
            "table_ratio": checked and checked.table_ratio[-1],
            "table_queries": checked and checked.table_queries,
            "known_recovery": known and dataclasses.asdict(known),
        }
        print_json(reports.manifest_fields(manifest) | extra)
    else:
        if checked:
            reports.print_selection(checked)
        print_facts(
            {"Package": result.output, **reports.manifest_facts(manifest)}
            | _source_facts(result)
            | (reports.audit_facts(manifest) if manifest.audit else {})
        )
    if result.signer_is_new:
        note(f"Created a new root key, {result.signer}.")
    note("The package opens only with its new key: save it with `semiopen keys backup FILE`.")
    if manifest.audit:
        note(f"The audit's report is {result.output}-audit/audit.html.")
    if known:
        note(f"Audited: {known}")
    if not known or known.layers < result.layers:
        note(reports.UNAUDITED if checked else "The package is unaudited at its depth.")
