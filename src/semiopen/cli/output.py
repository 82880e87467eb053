"""Results on standard output; progress and warnings on standard error."""

import datetime
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from semiopen.runtime.process.console import one_line

if TYPE_CHECKING:
    from semiopen.runtime.doctor.findings import Finding

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")

_NOTE_SECONDS = 30


def note(text: str) -> None:
    print(one_line(text), file=sys.stderr, flush=True)


def print_json(fields: Mapping[str, Any]) -> None:
    click.echo(json.dumps(fields, indent=2))


def print_json_line(fields: Mapping[str, Any]) -> None:
    """For a command that goes on running, whose reader takes each line as it comes."""
    click.echo(json.dumps(fields))


def print_facts(facts: Mapping[str, object]) -> None:
    width = max(map(len, facts)) + 2
    for name, value in facts.items():
        click.echo(f"{name + ':':<{width}}{one_line(value)}")


def print_findings(findings: Iterable["Finding"]) -> None:
    for finding in findings:
        status = finding.status.upper() if finding.status == "problem" else finding.status
        click.echo(f"{status:<9}{finding.subject:<9}{one_line(finding.message)}")
        if finding.hint:
            click.echo(f"{'':<18}{one_line(finding.hint)}")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(Text(heading), overflow="fold") for heading in headings)
    table = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    for row in rows:
        table.add_row(*(Text(one_line(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def day(unix_time: int) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(unix_time))


def moment(unix_time: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(unix_time))


@contextmanager
def progress_display() -> Iterator[Callable[[str, int, int], None]]:
    """A bar on a terminal, and anywhere else a line for each step and then the time left."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    bar = Progress(
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    )
    task = bar.add_task("")
    current, began, began_at, noted = None, 0.0, 0, 0.0

    def report(step: str, done: int, total: int) -> None:
        nonlocal current, began, began_at, noted
        now = time.monotonic()
        if step != current:
            current, began, began_at, noted = step, now, done, now
            bar.reset(task, description=escape(one_line(step)), total=total if total > 1 else None)
            bar.start()  # Not sooner, or it would draw over a passphrase prompt.
            if bar.disable:
                note(step)
        elif bar.disable and done > began_at and now - noted > _NOTE_SECONDS:
            noted, left = now, (now - began) * (total - done) / (done - began_at)
            note(f"{step}: {done / total:.0%}, {datetime.timedelta(seconds=round(left))} left")
        bar.update(task, completed=done)

    try:
        yield report
    finally:
        if current is not None and not bar.disable:
            bar.stop()
