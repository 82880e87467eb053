"""Attacking deployments in one context, and writing the report of all that was run."""

import importlib.metadata
import math
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from semiopen.formats.errors import SemiOpenError
from semiopen.formats.files import write_private
from semiopen.formats.home import home_folder
from semiopen.formats.package.manifest import NoDepthError, Selection
from semiopen.vendor_sdk.audit.attacks import deployments
from semiopen.vendor_sdk.audit.attacks.deployments import FULL, SOLID, Deployment, Spec
from semiopen.vendor_sdk.audit.attacks.recipes import FT_ALL, TABLE, why_not
from semiopen.vendor_sdk.audit.page.render import render_page
from semiopen.vendor_sdk.audit.report import summary, verdict
from semiopen.vendor_sdk.audit.report.headline import headline
from semiopen.vendor_sdk.audit.results import (
    AuditReport,
    DeploymentResult,
    Recommendation,
    Run,
    Study,
    VictimSummary,
)
from semiopen.vendor_sdk.audit.running.context import AuditContext
from semiopen.vendor_sdk.audit.running.jobs import jobs_for
from semiopen.vendor_sdk.audit.running.runs import run_job
from semiopen.vendor_sdk.ledger.notes import note_attack, note_audit
from semiopen.vendor_sdk.ledger.records import AttackResult
from semiopen.vendor_sdk.solid import selection

JSON_FILE, PAGE_FILE = "audit.json", "audit.html"

_MOST_FINDINGS = 6


class Campaign:
    def __init__(self, context: AuditContext) -> None:
        self.context, self.victim = context, context.victim
        self._places: dict[str, Deployment] = {}
        self._runs: dict[tuple[object, ...], Run] = {}

    def solid(self, epsilon: float | None) -> Selection:
        settings = self.context.settings
        options = selection.SolidSettings(
            selection.checked_epsilon(epsilon), settings.samples, settings.ranks.device
        )
        return selection.select_depth(self.victim.checkpoint, options, self.context.progress)

    def deployment(self, spec: Spec, epsilon: float | None = None) -> Deployment:
        if spec == SOLID:
            chosen = self.solid(epsilon)
            if chosen.layers is None:
                raise NoDepthError(chosen)
            spec = int(self.context.ranks.as_on_main(torch.tensor(chosen.layers)))
        place = deployments.from_spec(self.victim, spec, self.context.shipped_depth)
        if place.known_layers:
            self.context.warn(
                "These weights, or some that differ by an adapter, were packed at depth "
                f"{place.known_layers[0]}, so the layers above that count as known. If that "
                "package never left you, pass --ignore-packed."
            )
        return place

    def attack(
        self,
        places: Sequence[Deployment],
        budgets: Sequence[int] | None = None,
        stop_above: float | None = None,
    ) -> list[Run]:
        """Every chosen attack on each, or just until one recovers more than `stop_above`."""
        context = self.context
        context.tables.expected |= {place.depth for place in places if place.depth}
        jobs = [
            job
            for place in places
            for job in jobs_for(
                context, place, budgets or context.settings.budgets, self._attacks(place)
            )
        ]
        if stop_above is not None:  # The table is the likeliest to end it, and is quick.
            jobs.sort(key=lambda job: job.attack != TABLE)
        runs = []
        for number, job in enumerate(jobs, 1):
            run = run_job(context, job, f"Run {number} of {len(jobs)}, {job}")
            run = summary.by_measure(run, context.settings.measure)
            self._places[job.deployment.name] = job.deployment
            self._runs[run.deployment, run.attack, run.start, run.queries, run.seed] = run
            runs.append(run)
            if stop_above is not None and summary.exceeds(run, stop_above):
                break
        return runs

    def attack_each(self, places: Sequence[Deployment]) -> list[Deployment]:
        """Attack them, and return them without repeats: SOLID's choice may also be named."""
        distinct = list({place.name: place for place in places}.values())
        self.attack(distinct)
        return distinct

    def _attacks(self, place: Deployment) -> list[str]:
        chosen = self.context.settings.attacks
        possible = [name for name in chosen if not why_not(name, place)]
        if place.name == FULL and FT_ALL not in possible and self.context.settings.trains:
            possible.append(FT_ALL)  # The floor is measured by the one trained attack that it has.
        if not possible:
            self.context.warn(
                f"{chosen[0]} was not run on {place.name}: {why_not(chosen[0], place)}."
            )
        return possible

    def runs_on(self, name: str) -> list[Run]:
        return [run for run in self._runs.values() if run.deployment == name]

    def strongest_by_depth(self) -> dict[int, Run]:
        """Of the deployments that a package could have, from the shallowest."""
        names = {place.depth: name for name, place in self._places.items() if place.depth}
        return {depth: summary.strongest(self.runs_on(names[depth])) for depth in sorted(names)}

    def note_in_home(self) -> None:
        """So that `list`, `pack` and `license issue` know what was found."""
        context = self.context
        for name, place in self._places.items() if context.ranks.is_main else ():
            best = summary.strongest(self.runs_on(name))
            note_audit(
                home_folder(),
                report=str(context.workspace.output),
                source_sha256=context.source_sha256,
                deployment=name,
                source=self.victim.checkpoint.source.name,
                sealed_layers=place.depth,
                attack=best.attack,
                query_tokens=best.query_tokens,
                ratio=best.ratio,
            )
            if place.depth and best.recovery is not None:
                what = context.source_sha256, place.depth, context.settings.measure
                result = AttackResult(*what, best.attack, best.query_tokens, best.recovery)
                note_attack(home_folder(), result)

    def facts(self, name: str) -> DeploymentResult:
        place, limit = self._places[name], self.context.settings.max_recovery
        sealed = sum(self.victim.parameters[each].numel() for each in place.sealed)
        return DeploymentResult(
            name=name,
            description=place.description,
            sealed_parameters=sealed,
            sealed_share=sealed / self.victim.inventory.total_parameters,
            known_layers=list(place.known_layers),
            query_budget=None if limit is None else summary.query_budget(self.runs_on(name), limit),
        )

    def report(
        self, study: Study | None = None, recommendation: Recommendation | None = None
    ) -> AuditReport:
        """Also writes it."""
        context, settings = self.context, self.context.settings
        runs = summary.with_deltas(list(self._runs.values()))
        if not runs and study is None:
            raise SemiOpenError(f"Nothing was run. {' '.join(context.caveats[-1:])}")
        report = AuditReport(
            semiopen_version=importlib.metadata.version("semiopen"),
            created=int(time.time()),
            verdict=self._verdict(study, recommendation),
            caveats=context.caveats
            + verdict.general_caveats(settings, runs, context.held_out.tokens),
            victim=VictimSummary(
                source=self.victim.checkpoint.source,
                parameters=self.victim.inventory.total_parameters,
                layers=self.victim.depth,
                accuracy=context.held_out.accuracy,
                perplexity=math.exp(context.held_out.loss),
                held_out_tokens=context.held_out.tokens,
            ),
            method=context.method(),
            measure=settings.measure,
            max_recovery=settings.max_recovery,
            deployments=[self.facts(name) for name in self._places],
            summaries=summary.summaries(runs),
            runs=runs,
            study=study,
            recommendation=recommendation,
        )
        if context.ranks.is_main:
            _write(report, context.workspace.output)
        return report

    def headline(self, advice: Recommendation, limit: float) -> list[str]:
        measure, shipped = self.context.settings.measure, self.context.shipped_depth
        return headline(advice, self.victim.depth, shipped, measure, limit)

    def _verdict(self, study: Study | None, advice: Recommendation | None) -> list[str]:
        measure, limit = self.context.settings.measure, self.context.settings.max_recovery
        best = {name: summary.strongest(self.runs_on(name)) for name in self._places}
        # The worst news first, but for the fully sealed model, which is only there to compare with.
        names = sorted(best, key=lambda name: (name == FULL, -(best[name].recovery or 0)))
        findings = {
            name: verdict.finding(self.facts(name), self.runs_on(name), measure, limit)
            for name in names[:_MOST_FINDINGS]
        }
        if advice and limit:
            name = self.strongest_by_depth()[advice.judged].deployment
            details = verdict.finding(self.facts(name), self.runs_on(name), measure, limit)[1:]
            sentences = [
                *self.headline(advice, limit),
                verdict.beside_honest_use(best[name].query_tokens),
                *details,
                *(said[0] for other, said in findings.items() if not self._places[other].depth),
            ]
        elif study:
            sentences = [study.finding]
        else:
            first, *others = findings.values()
            sentences = [*first, verdict.beside_honest_use(best[names[0]].query_tokens)]
            sentences += [sentence for each in others if each != first for sentence in each]
        return [*sentences, verdict.LOWER_BOUND] if names else sentences


def _write(report: AuditReport, folder: Path) -> None:
    write_private(folder / JSON_FILE, report.to_bytes(indent=1))
    write_private(folder / PAGE_FILE, render_page(report).encode())
