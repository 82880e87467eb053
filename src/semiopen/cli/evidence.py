"""`semiopen evidence`."""

import dataclasses
from typing import TYPE_CHECKING, Any

import click

import semiopen
from semiopen.cli.output import json_option, note, print_facts, print_json
from semiopen.formats.files import user_path
from semiopen.runtime.process.console import one_line

if TYPE_CHECKING:
    from semiopen.vendor_sdk.evidence.appraisal import Appraisal


@click.group()
def evidence() -> None:
    """Verify SEV-SNP and TDX evidence, or describe this VM to a vendor."""


@evidence.command()
@click.argument("file")
@click.option(
    "--cert", metavar="FILE", help="For SEV-SNP, read the chip's VCEK or VLEK, in PEM or DER."
)
@click.option(
    "--chain", metavar="FILE", help="For SEV-SNP, read AMD's ARK and its ASK or ASVK, in PEM."
)
@click.option(
    "--collateral", metavar="FILE", help="For TDX, read Intel's collateral, as dcap-qvl's JSON."
)
@click.option("--crl", metavar="FILE", help="For SEV-SNP, also apply AMD's revocation list.")
@click.option(
    "--at",
    type=click.IntRange(0, 2**53),
    metavar="UNIX_TIME",
    help="Judge the certificates' dates at this time.  [default: the present]",
)
@click.option("--download", is_flag=True, help="Fetch what is missing from AMD or Intel.")
@click.option("--license", metavar="FILE", help="Also apply this licence's hardware policy.")
@click.option(
    "--image", metavar="DIR", help="Also require this image's measurement, and explain a mismatch."
)
@json_option
def verify(file: str, as_json: bool, **options: Any) -> None:
    """Check the SEV-SNP report or TDX quote in FILE.

    FILE holds the raw bytes, or is an enclave's request.json. A report needs --cert and --chain,
    and a quote needs --collateral, unless the request brings them or --download fetches them. The
    chip and firmware are checked only with --license, and the measurement with that or --image.
    The command exits with 1 unless the evidence passes.
    """
    appraisal = semiopen.verify_evidence(file, **options)
    if as_json:
        print_json(_as_json(appraisal))
    else:
        _print(appraisal)
    if not appraisal.ok:
        raise click.exceptions.Exit(1)


@evidence.command()
@click.option("-o", "--output", metavar="FILE", help="Write to this new file, not to stdout.")
@json_option
def collect(output: str | None, as_json: bool) -> None:
    """Describe this VM, so that a vendor can tie a licence to it.

    Run the command as root in an SEV-SNP or TDX guest. It writes the TEE kind, chip id and firmware
    levels (the TCB), which the vendor gives to `license issue --machine`. For an image with no
    login, run `enclave probe` on the host instead.
    """
    document = semiopen.collect_evidence().to_bytes(indent=2)
    if output is not None:
        with user_path(output).open("xb") as file:
            file.write(document)
        note(f"Wrote {output}. Send it to the vendor.")
    if output is None or as_json:
        click.echo(document, nl=False)


def _as_json(appraisal: "Appraisal") -> dict[str, Any]:
    listed = appraisal.measurement
    return {
        "ok": appraisal.ok,
        **dataclasses.asdict(appraisal),
        "measurement": listed and listed.partition(":")[0],
        "license_measurement": listed,
    }


def _print(appraisal: "Appraisal") -> None:
    def levels(tcb: dict[str, int] | None) -> str | None:
        return ",".join(f"{part}={level}" for part, level in tcb.items()) if tcb else None

    def mask(bits: list[int] | None) -> str | None:
        return None if bits is None else hex(sum(1 << bit for bit in bits))

    facts = {
        "Result": "ok" if appraisal.ok else "REFUSED",
        "TEE": appraisal.tee,
        "Product": appraisal.product,
        "Variant": appraisal.variant,
        "Measurement": appraisal.measurement,
        "Report data": appraisal.report_data,
        "Chip id": appraisal.chip_id,
        "Reported TCB": levels(appraisal.reported_tcb),
        "Launch TCB": levels(appraisal.launch_tcb),
        "Mitigations": mask(appraisal.mitigation_bits),
        "Launch mitigations": mask(appraisal.launch_mitigation_bits),
        "Platform": mask(appraisal.platform_bits),
        "VMPL": appraisal.vmpl,
        "TCB status": appraisal.tdx_status,
        "Advisories": ", ".join(appraisal.advisories) or None,
    }
    print_facts({name: value for name, value in facts.items() if value is not None})
    for failure in appraisal.failures:
        click.echo(f"- {one_line(failure)}")
