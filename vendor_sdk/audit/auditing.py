"""`audit` and `study`: attacking a vendor's own plaintext model."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from semiopen.formats.errors import SemiOpenError
from semiopen.formats.files import StrPath, user_path
from semiopen.formats.home import home_folder
from semiopen.runtime.arguments import as_list
from semiopen.runtime.hub import HUB_OPTIONS
from semiopen.vendor_sdk.audit import studies
from semiopen.vendor_sdk.audit.bench import Bench, open_bench
from semiopen.vendor_sdk.audit.campaign import Campaign
from semiopen.vendor_sdk.audit.deployments import SOLID, check_spec
from semiopen.vendor_sdk.audit.results import AuditReport
from semiopen.vendor_sdk.audit.settings import Settings
from semiopen.vendor_sdk.audit.summary import strongest
from semiopen.vendor_sdk.planning import check_disk
from semiopen.vendor_sdk.progress import Progress, silent
from semiopen.vendor_sdk.release.history import note_audit
from semiopen.vendor_sdk.solid.selection import checked_epsilon
from semiopen.vendor_sdk.sources.checkpoint import find_model


def audit(
    source: StrPath,
    output: StrPath | None = None,
    *,
    layers: int | Sequence[int] = (),
    deployments: str | Sequence[str] = (),
    epsilon: float | None = None,
    progress: Progress = silent,
    **options: Any,
) -> AuditReport:
    """Measure how much of a model a thief could rebuild with its bottom `layers` sealed.

    With neither `layers` nor `deployments`, SOLID chooses. The report is also written to `output`,
    by default `<source's name>-audit`, and a run that was killed goes on from there. docs/audit.md
    lists the `options`, such as `attacks`, `donors`, `queries`, `data` and `eval`.
    """
    specs = _specs(layers, deployments) or [SOLID]
    if epsilon is not None and SOLID not in specs:
        raise SemiOpenError("epsilon is only for the solid deployment, which is not among these.")
    checked_epsilon(epsilon)
    with _campaign(source, output, "audit", progress, options) as campaign:
        places = [campaign.deployment(spec, epsilon) for spec in specs]
        campaign.attack(list({place.name: place for place in places}.values()))
        report = campaign.report()
        if campaign.bench.ranks.is_main:
            _note_in_home(report, campaign.bench)
        return report


def _note_in_home(report: AuditReport, bench: Bench) -> None:
    for place in report.deployments:
        best = strongest([run for run in report.runs if run.deployment == place.name])
        kind, _, depth = place.name.partition(":")
        note_audit(
            home_folder(),
            report=str(bench.workspace.output),
            source_sha256=bench.source_sha256,
            deployment=place.name,
            source=report.victim.source.name,
            sealed_layers=int(depth) if kind == "bottom" else None,
            attack=best.attack,
            query_tokens=best.query_tokens,
            ratio=best.ratio,
        )


def study(
    name: str,
    source: StrPath,
    output: StrPath | None = None,
    *,
    layers: int | Sequence[int] = (),
    deployments: str | Sequence[str] = (),
    epsilons: float | Sequence[float] = (),
    window: int | None = None,
    progress: Progress = silent,
    **options: Any,
) -> AuditReport:
    """Run one of the paper's studies, with `audit`'s options. docs/audit.md describes each."""
    chosen: list[float] = as_list(epsilons)
    scope = studies.Scope(_specs(layers, deployments), list(map(checked_epsilon, chosen)), window)
    run, defaults = studies.find(name, scope)
    options = defaults | {key: value for key, value in options.items() if value not in ((), [])}
    with _campaign(source, output, name, progress, options) as campaign:
        return campaign.report(run(campaign, scope))


def report_folder(source: StrPath, output: StrPath | None, kind: str) -> Path:
    return user_path(output or f"{user_path(source).resolve().name}-{kind}").absolute()


def _specs(layers: int | Sequence[int], deployments: str | Sequence[str]) -> list[str]:
    depths: list[int] = as_list(layers)
    if any(depth < 1 for depth in depths):
        raise SemiOpenError("layers must be at least 1.")
    named = [deployments] if isinstance(deployments, str) else deployments
    specs = [*(f"bottom:{depth}" for depth in depths), *named]
    return list(dict.fromkeys(map(check_spec, specs)))


@contextlib.contextmanager
def _campaign(
    source: StrPath, output: StrPath | None, kind: str, progress: Progress, options: dict[str, Any]
) -> Iterator[Campaign]:
    hub_options = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
    trust_remote_code = options.pop("trust_remote_code", False)
    settings, folder = Settings.read(**options), report_folder(source, output, kind)
    try:
        with find_model(source, hub_options, trust_remote_code) as model:
            check_disk(model, folder, 0)
            with (
                model.open() as checkpoint,
                open_bench(checkpoint, settings, folder, hub_options, progress) as bench,
            ):
                yield Campaign(bench)
    except OSError as error:
        raise SemiOpenError(
            f"The audit stopped at {error.filename or folder}: {error.strerror or error}.",
            "Mend that and run it again, and it goes on from its last checkpoint.",
        ) from error
