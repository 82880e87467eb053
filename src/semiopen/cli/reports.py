"""How a selection and a package are shown."""

from typing import TYPE_CHECKING, Any

import click

from semiopen.cli.output import print_table

if TYPE_CHECKING:
    from semiopen import Manifest, Selection

UNAUDITED = "DD is a proxy for protection, not a measure of it. The package is unaudited."
# Not "pass", which would read as a finding about protection.
_VERDICTS = {"pass": "chosen", "fail": "too few", "unsettled": "unsettled"}


def selection_fields(selection: "Selection") -> dict[str, Any]:
    fields = selection.model_dump(mode="json")
    for row, depth in zip(fields["depths"], selection.depths, strict=True):
        row["passing_epsilon"] = depth.passing_epsilon
    for row, ratio in zip(fields["depths"], fields.get("table_ratio", ()), strict=False):
        row["table_ratio"] = ratio
    return {**fields, "dd": selection.dd}


def print_selection(selection: "Selection") -> None:
    headings = ["Layers", "DD", *(f"Seed {seed}" for seed in selection.seeds)]
    rows: list[list[object]] = [
        [
            depth.layers,
            *(f"{value:.2f}" for value in (depth.dd, *depth.dd_by_seed, depth.threshold)),
            depth.samples,
            f"{depth.sealed_share:.1%}",
            _VERDICTS[depth.verdict],
        ]
        for depth in selection.depths
    ]
    full = (f"{value:.2f}" for value in (selection.dd_full, *selection.dd_full_by_seed))
    rows.append(["all", *full, "", selection.samples_used, "100%", ""])
    headings += ["Threshold", "Samples", "Sealed", "SOLID"]
    ratios = getattr(selection, "table_ratio", [])[: len(selection.depths)]  # Not in a manifest.
    if ratios:
        headings.append("Table keeps")
        rows = [[*row, cell] for row, cell in zip(rows, [*map(percent, ratios), ""], strict=True)]
    print_table(headings, rows)
    data = "model-written samples" if selection.data == "model-written" else "samples"
    click.echo(
        f"Epsilon {selection.epsilon:g}; "
        f"scored {selection.samples_used:,} of {selection.samples_read:,} {data}."
    )
    if queries := getattr(selection, "table_queries", None):
        click.echo(
            f"A thief can replace the sealed layers with a lookup table, for {queries:,} query "
            "tokens. The last column is the share of the model's accuracy that this keeps."
        )


def manifest_fields(manifest: "Manifest") -> dict[str, Any]:
    selection = manifest.selection and selection_fields(manifest.selection)
    return {
        **manifest.model_dump(mode="json"),
        "layers": manifest.sealed_layers,
        "fingerprint": manifest.root.fingerprint,
        "selection": selection,
    }


def manifest_facts(manifest: "Manifest") -> dict[str, object]:
    share = manifest.sealed_parameters / max(1, manifest.total_parameters)
    return {
        "Name": manifest.name,
        "Version": manifest.version,
        "Sealed": f"{manifest.sealed_layers} of {manifest.total_layers} layers, "
        f"{share:.1%} of {manifest.total_parameters:,} parameters",
        "Package id": manifest.package_id,
        "Seal id": manifest.seal_id,
        "Signer": manifest.root.fingerprint,
    }


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:z.1%}"


def audit_facts(manifest: "Manifest") -> dict[str, object]:
    from semiopen.formats.package.manifest import MEASURED

    if (audit := manifest.audit) is None:
        return {"Audit": "not audited"}
    budget = "none, since training had not levelled off" if audit.still_rising else "none"
    tried = ", ".join(audit.attacks) or "none"
    if audit.query_budget is not None:
        budget = (
            f"the attacks tried stayed under the limit with up to {audit.query_budget:,} tokens, "
            "counting all customers and honest use"
        )
    return {
        "Audit": f"{audit.attack} rebuilt {percent(audit.recovery)} of {MEASURED[audit.measure]}"
        f"{', still rising' * audit.still_rising}; the limit was {percent(audit.max_recovery)}",
        "Attacks tried": f"{tried}, with {audit.queries:,} query tokens",
        "Query budget": budget,
        "Fully sealed floor": percent(audit.floor),
        "Tuning gain kept": percent(audit.gain_kept),
    } | {f"Caveat {number}": caveat for number, caveat in enumerate(audit.caveats, 1)}
