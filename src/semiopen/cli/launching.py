"""`semiopen enclave launch` and `semiopen enclave probe`."""

import dataclasses
import shlex
from typing import Any

import click

import semiopen
from semiopen.cli import options, readiness
from semiopen.cli.output import json_option, note, print_facts, print_findings, print_json
from semiopen.runtime.process.console import until_stopped

_vm_options = options.together(
    click.option("--emulate", is_flag=True, help="Run with no TEE, which protects nothing."),
    click.option("--tee", type=click.Choice(["sev-snp", "tdx"]), help="[default: this host's]"),
    click.option("--vcpus", type=int, help="[default: 2]"),
    click.option("--cpu", metavar="MODEL", help="QEMU's name.  [default: the best for this host]"),
    click.option("--memory-gib", type=int, help="[default: 4, or more for a large package]"),
    click.option("--qemu", metavar="PROGRAM", help="[default: qemu-system-x86_64]"),
    click.option("--boot-seconds", type=int, help="Give up on a silent VM.  [default: 600]"),
)


@click.command()
@click.argument("image")
@click.argument("package")
@click.option("--license", metavar="FILE", envvar="SEMIOPEN_LICENSE", required=True)
@options.connection
@click.option("--listen", metavar="HOST:PORT", help="[default: 127.0.0.1:8751]")
@options.advertise
@click.option(
    "--exchange",
    metavar="DIR",
    help="Ask by files in this folder.  [default: `exchange`, if the licence names no broker]",
)
@options.broker
@options.metrics
@click.option("--log-file", metavar="FILE", help="[default: beside the connection file]")
@_vm_options
@click.option("--print", "only_prints", is_flag=True, help="Only show QEMU's command.")
@readiness.json_option
def launch(only_prints: bool, as_json: bool, **given: Any) -> None:
    """Run the vendor's IMAGE under QEMU, as the enclave of the PACKAGE folder."""
    with until_stopped(), readiness.announced(as_json, readiness.of_enclave):
        if only_prints:
            from semiopen.runtime.launcher.launching import preview_launch

            command = preview_launch(**options.chosen(given))
            if as_json:
                print_json({"command": command})
            else:
                click.echo(shlex.join(command))
        else:
            semiopen.launch_enclave(**options.chosen(given))


@click.command()
@click.argument("image")
@click.argument("package", required=False)
@click.option("-o", "--output", metavar="DIR", help="[default: probe]")
@click.option("--license", metavar="FILE", help="Also judge the report by this licence.")
@_vm_options
@json_option
def probe(as_json: bool, **given: Any) -> None:
    """Boot IMAGE once, to describe this machine to a vendor or to find what is wrong.

    With PACKAGE, the VM gets the memory that its launch would. The command asks for no key, and
    exits with 1 if it finds a problem.
    """
    found = semiopen.probe_image(**options.chosen(given))
    machine, measurement = found.machine, found.measurement
    rtmr0 = measurement.split(":")[1] if measurement and ":" in measurement else None
    if machine and measurement:
        from semiopen.formats.image.description import open_image
        from semiopen.runtime.doctor.findings import Notes
        from semiopen.vendor_sdk.measuring.mismatch import explain_mismatch

        notes = Notes("tee", found.findings)
        if reason := explain_mismatch(open_image(given["image"]), machine.tee, measurement):
            notes.warning("The measurement is not one that the image predicts.", reason)
        else:
            notes.ok("The measurement is one that the image predicts.")
    if as_json:
        print_json(
            {
                "ok": found.ok,
                "findings": [dataclasses.asdict(finding) for finding in found.findings],
                "output": str(found.output),
                "machine": machine and machine.model_dump(mode="json"),
                "measurement": measurement,
                "rtmr0": rtmr0,
            }
        )
    else:
        print_findings(found.findings)
        if measurement:
            print_facts({"Measurement": measurement} | ({"RTMR 0": rtmr0} if rtmr0 else {}))
            note(f"Wrote machine.json, for the vendor, and evidence.bin in {found.output}.")
    if not found.ok:
        raise click.exceptions.Exit(1)
