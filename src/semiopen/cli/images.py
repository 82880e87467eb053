"""`semiopen enclave image`."""

from typing import Any

import click

import semiopen
from semiopen.cli import options
from semiopen.cli.output import json_option, print_facts, print_json, progress_display


@click.command()
@click.option("-o", "--output", metavar="DIR", required=True, help="The folder to write.")
@click.option(
    "--engine",
    type=click.Choice(["onnx", "torch"]),
    help="torch also serves packages with no graph.  [default: that of --inputs, or onnx]",
)
@click.option("--vendor-key", metavar="FILE", help="The public root key.  [default: this home's]")
@click.option(
    "--inputs",
    metavar="DIR",
    help="Fetch nothing: build from an image's inputs, or a folder of .deb files and wheels.",
)
@click.option("--overwrite", is_flag=True, help="Replace an image in the output folder.")
@json_option
def image(as_json: bool, **given: Any) -> None:
    """Build the enclave's VM image, and predict its measurements."""
    with progress_display() as progress:
        made = semiopen.build_image(**options.chosen(given), progress=progress)
    if as_json:
        print_json(
            {
                **vars(made),
                "output": str(made.output),
                "sev_snp": [each.model_dump() for each in made.sev_snp],
                "tdx": made.tdx.model_dump(),
            }
        )
        return
    facts: dict[str, object] = {
        "Image": made.output,
        "Engine": made.engine,
        "Root key": made.signer,
        **made.files,
        "SEV-SNP": f"{len(made.sev_snp)} measurements, in image.json",
        "TDX MRTD": made.tdx.mrtd,
        "TDX RTMR 1": made.tdx.rtmr1,
        "TDX RTMR 2": made.tdx.rtmr2,
    }
    if made.differing:
        facts["Rebuild"] = f"differs from the earlier image in {', '.join(made.differing)}"
    elif made.differing is not None:
        facts["Rebuild"] = "the same bytes as the earlier image"
    print_facts(facts)
