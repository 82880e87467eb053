"""How a selection and a package are shown."""

from typing import TYPE_CHECKING, Any

import click

from semiopen.cli.output import print_table

if TYPE_CHECKING:
    from semiopen import Manifest, Selection

UNAUDITED = "DD is a proxy for protection, not a measure of it. The package is unaudited."


def selection_fields(selection: "Selection") -> dict[str, Any]:
    fields = selection.model_dump(mode="json")
    for row, depth in zip(fields["depths"], selection.depths, strict=True):
        row["passing_epsilon"] = depth.passing_epsilon
    return {**fields, "dd": selection.dd}


def print_selection(selection: "Selection") -> None:
    headings = ["Layers", "DD", *(f"Seed {seed}" for seed in selection.seeds)]
    rows: list[list[object]] = [
        [
            depth.layers,
            *(f"{value:.2f}" for value in (depth.dd, *depth.dd_by_seed, depth.threshold)),
            depth.samples,
            f"{depth.sealed_share:.1%}",
            depth.verdict,
        ]
        for depth in selection.depths
    ]
    full = (f"{value:.2f}" for value in (selection.dd_full, *selection.dd_full_by_seed))
    rows.append(["all", *full, "", selection.samples_used, "100%", ""])
    print_table([*headings, "Threshold", "Samples", "Sealed", "Result"], rows)
    data = "model-written samples" if selection.data == "model-written" else "samples"
    click.echo(
        f"Epsilon {selection.epsilon:g}; "
        f"scored {selection.samples_used:,} of {selection.samples_read:,} {data}."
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
