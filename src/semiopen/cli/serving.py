"""`semiopen enclave`."""

import dataclasses
from typing import Any

import click

import semiopen
from semiopen.cli import images, launching, options, readiness
from semiopen.cli.output import json_option, moment, note, print_facts, print_json
from semiopen.runtime.process.console import until_stopped


@click.group(commands=[images.image, launching.launch, launching.probe])
def enclave() -> None:
    """Run a package's sealed layers for many clients."""


@enclave.command("serve")
@click.argument("package")
@click.option(
    "--license",
    metavar="FILE",
    envvar="SEMIOPEN_LICENSE",
    help="With none, this home's key store grants the key.",
)
@options.connection
@click.option(
    "--listen",
    metavar="ADDRESS",
    multiple=True,
    help="HOST:PORT or unix:PATH.  [default: a socket beside the connection file]",
)
@options.advertise
@click.option("--exchange", metavar="DIR", help="Ask by files in this folder, across an air gap.")
@options.broker
@options.vendor_key
@options.metrics
@click.option("--cache-mib", type=int, help="Memory for all clients' caches.  [default: 4096]")
@click.option("--step-mib", type=int, help="Memory for one call.  [default: 8192]")
@click.option("--max-clients", type=int, help="[default: 256]")
@click.option("--max-steps-per-second", type=int, help="[default: 10000 a client]")
@readiness.json_option
def serve_enclave(as_json: bool, **given: Any) -> None:
    """Get the key for the PACKAGE folder, and serve until stopped or the lease ends."""
    with until_stopped(), readiness.announced(as_json, readiness.of_enclave):
        semiopen.serve_enclave(**options.chosen(given))


@enclave.command()
@click.option("-o", "--output", metavar="FILE", help="[default: semiopen-enclave.tar]")
@click.option("--vendor-key", metavar="FILE", help="The public root key.  [default: this home's]")
@click.option("--overwrite", is_flag=True, help="Replace the output file.")
@json_option
def bundle(as_json: bool, **given: Any) -> None:
    """Build the enclave's runtime for a confidential VM, and print its digest."""
    made = semiopen.bundle_enclave(**options.chosen(given))
    if as_json:
        print_json(dataclasses.asdict(made) | {"output": str(made.output)})
    else:
        print_facts({"Bundle": made.output, "SHA-256": made.sha256, "Root key": made.signer})


@enclave.command()
@click.option("--license", metavar="FILE", envvar="SEMIOPEN_LICENSE", required=True)
@click.option("--folder", metavar="DIR", help="Where they are.  [default: this home's statements/]")
@options.broker
@json_option
def settle(as_json: bool, **given: Any) -> None:
    """Send the statements that stopped enclaves could not, to get their unused tokens back."""
    done = semiopen.send_statements(**options.chosen(given))
    if as_json:
        print_json(dataclasses.asdict(done))
    else:
        print_facts({"Sent": done.sent, "Refused": done.refused, "Still kept": done.kept})
    if done.trouble:
        raise semiopen.GrantError(done.trouble)


@enclave.command()
@click.argument("connection_file", default="enclave.json")
@json_option
def status(connection_file: str, as_json: bool) -> None:
    """Show a running enclave's time and tokens left."""
    found = semiopen.enclave_status(connection_file)
    if as_json:
        unleased = None if found.is_unlimited else found.license_tokens_left
        allowance = {"license_tokens_left": unleased, "is_unlimited": found.is_unlimited}
        print_json(found.model_dump(mode="json") | allowance)
        return
    facts: dict[str, object] = {
        "Package": f"{found.name} {found.version}",
        "Package id": found.package_id,
        "TEE": found.tee,
        "Engine": found.engine,
        "Clients": found.clients,
        "Cache": f"{found.cache_bytes / 2**20:,.1f} MiB",
        "Tokens used": f"{found.tokens_used:,}",
        "Licence": found.license_id or "none, so unmetered",
    }
    if found.replays is not None:
        facts["Replays"] = f"{found.replays:,} lost caches, of {found.replayed_tokens:,} tokens"
    if found.license_expires is not None:
        more = "unlimited" if found.is_unlimited else f"{found.license_tokens_left:,} more"
        facts |= {
            "Lease": found.lease,
            "Lease has": f"{found.tokens_left:,} tokens, {found.seconds_left:,} seconds",
            "Licence has": f"{more} tokens",
            "Licence expires": moment(found.license_expires),
            "Renewal": found.renewal or "not overdue",
        }
    print_facts(facts)
    for notice in found.notices.values():
        note(f"Warning: {notice}")
