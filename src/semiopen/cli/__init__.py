"""The `semiopen` command. Each subcommand imports what it needs only when it runs."""

import io
import os
import sys
import warnings
from typing import Any

import click

import semiopen
from semiopen.cli import (
    auditing,
    broker,
    doctor,
    evidence,
    grant,
    keys,
    ledger,
    licenses,
    listing,
    marking,
    packages,
    packing,
    push,
    run,
    serving,
    versions,
)
from semiopen.cli.output import note
from semiopen.formats.errors import SemiOpenError, SemiOpenWarning
from semiopen.runtime.process.console import one_line


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """The one place where a user's mistake becomes a line and a hint. A bug keeps its trace."""
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if os.isatty(2) else "1")
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # Names need not fit the terminal's encoding.
        with warnings.catch_warnings():
            warnings.simplefilter("default", SemiOpenWarning)
            warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
            try:
                return super().invoke(ctx)
            except SemiOpenError as error:
                message, hint = error.message, error.hint
            except BrokenPipeError:
                raise
            except OSError as error:
                place = f"{error.filename}: " if error.filename else ""
                message, hint = f"{place}{error.strerror or error}.", None
        note(f"Error: {one_line(message)}")
        if hint:
            note(f"Hint: {hint}")
        raise click.exceptions.Exit(1)


@click.group(
    cls=_Group,
    commands=[
        packing.pack,
        packing.select,
        auditing.audit,
        auditing.study,
        packages.inspect,
        packages.verify,
        push.push,
        versions.sign,
        versions.rekey,
        versions.reseal,
        marking.mark,
        marking.trace,
        listing.list_packages,
        doctor.doctor,
        run.run,
        keys.keys,
        licenses.license,
        ledger.ledger,
        grant.grant,
        broker.broker,
        serving.enclave,
        evidence.evidence,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(semiopen.__version__)
def main() -> None:
    """Ship an LLM on-premises with its bottom layers sealed and the rest open."""
