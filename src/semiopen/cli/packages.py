"""`semiopen inspect` and `semiopen verify`."""

from typing import Any

import click

import semiopen
from semiopen.cli import options, reports
from semiopen.cli.output import json_option, print_facts, print_json


@click.command()
@click.argument("package")
@options.revision
@options.endpoint
@json_option
def inspect(package: str, as_json: bool, **hub_options: Any) -> None:
    """Show what a package says of itself. `verify` checks it."""
    manifest = semiopen.inspect(package, **hub_options)
    if as_json:
        print_json(reports.manifest_fields(manifest))
        return
    source, chooser = manifest.source, "an audit" if manifest.audit else "the vendor"
    if manifest.selection:
        is_lifted = manifest.selection.layers != manifest.sealed_layers
        chooser = (
            "an earlier version, deeper than SOLID's" if is_lifted else "SOLID, whose DD is a proxy"
        )
    print_facts(
        reports.manifest_facts(manifest)
        | {
            "Source": f"{source.name}@{source.revision}" if source.revision else source.name,
            "Family": manifest.model_type,
            "Depth chosen by": chooser,
        }
        | reports.audit_facts(manifest)
    )
    if manifest.selection:
        reports.print_selection(manifest.selection)


@click.command()
@click.argument("package")
@options.vendor_key
@click.option("--license", metavar="FILE", help="A licence, which names the signer too.")
@click.option("--enclave", metavar="FILE", multiple=True, help="A connection file, which does too.")
@options.allow_derived
@options.revision
@options.endpoint
@json_option
def verify(package: str, as_json: bool, **given: Any) -> None:
    """Check a package's signer and every file. Exits with 1 unless all is well."""
    try:
        result = semiopen.verify(package, **options.chosen(given))
    except semiopen.SemiOpenError as error:
        if as_json:
            print_json({"ok": False, "failures": [error.message]})
        raise
    if as_json:
        print_json(
            {
                "ok": result.ok,
                "signer": result.signer,
                "fingerprint": result.fingerprint,
                "open_weights": result.open_weights,
                "layers": result.manifest.sealed_layers,
                "package_id": result.manifest.package_id,
                "seal_id": result.manifest.seal_id,
                "failures": result.failures,
            }
        )
    else:
        print_facts(
            {
                "Result": "ok" if result.ok else "not ok",
                "Signer": f"{result.fingerprint} ({result.signer})",
                "Open weights": result.open_weights,
            }
        )
    if not result.ok:
        raise semiopen.SemiOpenError(" ".join(result.failures), result.hint)
