"""Filling the template."""

import base64
import hashlib
from collections.abc import Callable, Hashable, Iterable
from datetime import UTC, datetime
from functools import cache
from typing import TypeVar

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from semiopen.formats.package.manifest import MEASURED
from semiopen.vendor_sdk.audit.page import plots, tables, wording
from semiopen.vendor_sdk.audit.results import AuditReport

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


def render_page(report: AuditReport) -> str:
    """The report as a self-contained HTML document. Write it as UTF-8."""
    style = _template("page.css").render()
    attacks = _grouped(
        report.runs, lambda run: (run.deployment, run.attack, run.start, run.queries)
    )
    return _template("page.html").render(
        report=report,
        measured=MEASURED[report.measure],
        created=_date(report.created),
        style=Markup(style),  # noqa: S704  # The package's own file, which takes no data.
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        attacks=list(attacks.values()),
        summaries=_grouped(report.summaries, lambda summary: summary.deployment),
        runs=_grouped(report.runs, lambda run: run.deployment),
    )


def _grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _date(seconds: int) -> str:
    try:
        return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M UTC")
    except (ValueError, OverflowError, OSError):
        return f"Unix time {seconds}"


def _printable(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return wording.visible(value)
    return value


@cache
def _template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader("semiopen.vendor_sdk.audit.page"),
        autoescape=True,
        finalize=_printable,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(plots=plots, tables=tables, wording=wording, map=map, zip=zip)
    environment.filters["by_group"] = lambda bars: _grouped(bars, lambda bar: bar.group).items()
    return environment.get_template(name)
