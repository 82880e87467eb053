"""`semiopen push`."""

import dataclasses
from typing import Any

import click

import semiopen
from semiopen.cli import options
from semiopen.cli.output import json_option, note, print_facts, print_json


@click.command()
@click.argument("package")
@click.argument("repo_id")
@options.endpoint
@click.option("--revision", metavar="BRANCH", help="Created if need be.  [default: main]")
@click.option("--tag", help="Tag the commit. An existing tag is never moved.")
@click.option("--allow-public", is_flag=True, help="Push even if the repo is not private.")
@options.allow_fewer_layers
@click.option(
    "--token-file",
    metavar="FILE",
    help="Read the hub token from this file.  [default: HF_TOKEN, or `hf auth login`]",
)
@options.vendor_key
@json_option
def push(package: str, repo_id: str, as_json: bool, **given: Any) -> None:
    """Verify a package and publish it to a private hub repo, in one commit.

    REPO_ID is owner/name. If the push is interrupted, run it again.
    """
    steps = set()

    def announce(step: str, done: int, total: int) -> None:
        # The hub client draws its own bars, which a second one would overwrite.
        if step not in steps:
            steps.add(step)
            note(step)

    result = semiopen.push(package, repo_id, progress=announce, **given)
    if as_json:
        print_json(dataclasses.asdict(result))
        return
    facts = {
        "Repo": f"{result.url} ({'private' if result.private else 'not private'})",
        "Branch": result.revision,
        "Commit": result.commit + ("" if result.changed else " (already there)"),
        "Tag": result.tag,
        "Removed": ", ".join(result.removed),
    }
    print_facts({name: value for name, value in facts.items() if value})
