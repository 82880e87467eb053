"""The paper's further studies. Each gives a table, and says what that table shows."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from semiopen.formats.errors import SemiOpenError
from semiopen.vendor_sdk.audit.attacks.deployments import (
    FULL,
    SOLID,
    Deployment,
    Spec,
    fitted_sap_dp,
    window,
)
from semiopen.vendor_sdk.audit.attacks.models import Network
from semiopen.vendor_sdk.audit.attacks.recipes import FT_ALL, RANDOM, SEM
from semiopen.vendor_sdk.audit.report.summary import correlations, strongest
from semiopen.vendor_sdk.audit.results import Run, Study
from semiopen.vendor_sdk.audit.running.campaign import Campaign
from semiopen.vendor_sdk.audit.scores import mean_of
from semiopen.vendor_sdk.audit.settings import AuditOptions
from semiopen.vendor_sdk.audit.studies.tuning_gain import Tuning

_EPSILONS = (0.01, 0.05, 0.1, 0.2, 0.5)
_MOST_WINDOWS = 8
_NOISE = 0.01
_NOISY_ROWS = 4
_RECOVERY = ["ratio", "agreement", "attack", "still rising"]
_LEAST_JUMP = 0.1


@dataclass(frozen=True)
class Scope:
    specs: list[Spec]
    epsilons: list[float]
    window: int | None


def _recovery(runs: Sequence[Run]) -> list[Any]:
    if not runs:
        raise SemiOpenError("None of these attacks applies to this study.", "Add --attack sem.")
    best = strongest(runs)
    return [best.recovery, best.agreement, best.attack, "yes" if best.still_rising else "no"]


def _percent(ratio: float | None) -> str:
    return "unmeasured" if ratio is None else f"{ratio:.0%}"


def _places(campaign: Campaign, specs: Sequence[Spec]) -> list[Deployment]:
    return [campaign.deployment(spec) for spec in specs]


def _doubling_depths(campaign: Campaign) -> list[int]:
    return [1 << power for power in range((campaign.victim.depth - 1).bit_length())]


def _depth(campaign: Campaign, scope: Scope) -> Study:
    places = campaign.attack_each(_places(campaign, scope.specs or _doubling_depths(campaign)))
    found = {place.name: _recovery(campaign.runs_on(place.name)) for place in places}
    rows: list[list[Any]] = [
        [name, campaign.facts(name).sealed_share, *cells] for name, cells in found.items()
    ]
    rows.sort(key=lambda row: row[1])
    least = min(rows, key=lambda row: row[2] or 0)
    rises = any((b[2] or 0) > (a[2] or 0) for a, b in itertools.pairwise(rows))
    return Study(
        name="depth",
        title="Recovery by how much is sealed",
        finding=f"Recovery was {_percent(rows[0][2])} with {rows[0][0]} sealed, and lowest, at "
        f"{_percent(least[2])}, with {least[0]}."
        + " Sealing more did not always lower it."
        * rises,
        columns=["deployment", "sealed share", *_RECOVERY],
        rows=rows,
        x="sealed share",
        y=["ratio", "agreement"],
    )


def _windows(campaign: Campaign, size: int, most: int) -> list[Deployment]:
    last = campaign.victim.depth - size
    if size < 1 or last < 1:
        raise SemiOpenError(f"window must be from 1 to {campaign.victim.depth - 1}.")
    # Closer together near the bottom, where the paper finds the transition.
    starts = (
        range(last + 1)
        if last < most
        else {round(last * (n / (most - 1)) ** 2) for n in range(most)}
    )
    return [window(campaign.victim, start, size) for start in sorted(starts)]


def _window(campaign: Campaign, scope: Scope) -> Study:
    size = 1 if scope.window is None else scope.window
    places = campaign.attack_each(
        _places(campaign, scope.specs) or _windows(campaign, size, _MOST_WINDOWS)
    )
    places.sort(key=lambda place: place.first_layer)
    rows = [[place.first_layer, *_recovery(campaign.runs_on(place.name))] for place in places]
    jumps = [((b[1] or 0) - (a[1] or 0), a, b) for a, b in itertools.pairwise(rows)]
    jump, below, above = max(jumps, key=lambda each: each[0], default=(0, rows[0], rows[0]))
    is_found = jump >= _LEAST_JUMP
    return Study(
        name="window",
        title="Recovery as a sealed window slides upward",
        finding=f"Recovery rises most, from {_percent(below[1])} to {_percent(above[1])}, as the "
        f"window moves from layer {below[0]} to layer {above[0]}."
        if is_found
        else f"No transition layer was found: no move upward raised recovery by {_LEAST_JUMP:.0%}.",
        columns=["first layer", *_RECOVERY],
        rows=rows,
        x="first layer",
        y=["ratio", "agreement"],
        statistics={"transition_layer": float(above[0]) if is_found else None},
    )


def _epsilon(campaign: Campaign, scope: Scope) -> Study:
    epsilons = sorted(set(scope.epsilons or _EPSILONS))
    # One search at the strictest scores every depth that a looser one could choose.
    scored = campaign.solid(epsilons[0]).depths
    depths = [next((d.layers for d in scored if d.passing_epsilon <= e), None) for e in epsilons]
    chosen = sorted({depth for depth in depths if depth})
    places = campaign.attack_each(_places(campaign, chosen))
    found = {place.depth: _recovery(campaign.runs_on(place.name)) for place in places}
    rows = [
        [epsilon, depth, *found.get(depth, [None] * 4)]
        for epsilon, depth in zip(epsilons, depths, strict=True)
    ]
    results = (f"{depth} ({_percent(cells[0])} recovered)" for depth, cells in found.items())
    return Study(
        name="epsilon",
        title="SOLID's depth, and its recovery, by epsilon",
        finding=f"For epsilon from {epsilons[0]:g} to {epsilons[-1]:g}, the depths that SOLID "
        f"chose were: {', '.join(results) or 'none'}.",
        columns=["epsilon", "layers", *_RECOVERY],
        rows=rows,
        x="epsilon",
        y=["ratio", "agreement"],
    )


def _queries(campaign: Campaign, scope: Scope) -> Study:
    if len(scope.specs) > 1:
        raise SemiOpenError("The queries study takes one deployment.")
    (place,) = campaign.attack_each(_places(campaign, scope.specs or [SOLID]))
    runs, budgets = campaign.runs_on(place.name), campaign.context.settings.budgets
    rows = [[b, *_recovery([run for run in runs if run.queries in (0, b)])] for b in budgets]
    allowed = campaign.facts(place.name).query_budget
    return Study(
        name="queries",
        title=f"Recovery of {place.name} by the number of queries",
        finding=f"Recovery went from {_percent(rows[0][1])} with {budgets[0]:,} query tokens to "
        f"{_percent(rows[-1][1])} with {budgets[-1]:,}."
        + " It was still rising." * (rows[-1][4] == "yes")
        + f" The attacks tried stayed under the limit with up to {allowed or 0:,}." * bool(allowed),
        columns=["query tokens", *_RECOVERY],
        rows=rows,
        x="query tokens",
        y=["ratio", "agreement"],
        plot="log-x" if budgets[0] else "line",
    )


def _dd(campaign: Campaign, scope: Scope) -> Study:
    places = _places(campaign, scope.specs or _doubling_depths(campaign)[:3])
    places += [] if scope.specs else _windows(campaign, 1, 4)[1:]
    rows: list[list[Any]] = []
    for place in campaign.attack_each(places):
        runs = [r for r in campaign.runs_on(place.name) if r.start == RANDOM]
        # Before its first step a replica is just what DD scores: the sealed part drawn at random.
        dd = mean_of(run.curve[0].loss for run in runs if "+" not in run.attack)
        rows.append([place.name, dd, max((r.adr for r in runs if r.adr is not None), default=None)])
    known = [row for row in rows if None not in row]
    found = correlations([row[1] for row in known], [row[2] for row in known])
    return Study(
        name="dd",
        title="Distillation difficulty against ADR",
        finding="DD and ADR cannot be correlated: that needs three deployments, which must differ."
        if found["pearson"] is None
        else f"Over {len(known)} deployments, DD and ADR have a Pearson correlation of "
        f"{found['pearson']:.2f} and a Spearman correlation of {found['spearman']:.2f}. "
        "DD predicts protection only as far as these are near -1.",
        columns=["deployment", "DD", "ADR"],
        rows=rows,
        x="DD",
        y=["ADR"],
        plot="scatter",
        statistics=found,
    )


def _layer_outputs(network: Network, ids: torch.Tensor) -> torch.Tensor:
    """[layers, batch, length, width]."""
    outputs = []

    def keep(output: torch.Tensor) -> torch.Tensor:
        outputs.append(output)
        return output

    with torch.no_grad():
        network.run(ids, dict.fromkeys(map(network.layer_path, range(network.depth)), keep))
    return torch.stack(outputs)


def _amplification(campaign: Campaign, scope: Scope) -> Study:
    victim, context = campaign.victim, campaign.context
    ids = context.held_out.rows[:_NOISY_ROWS].to(victim.device)
    victim.hold()
    clean, errors = _layer_outputs(victim, ids), []
    for seed in context.settings.seeds:
        draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(seed))
        weights = ((name, victim.parameters[name]) for name in sorted(victim.names_in([0])))
        noisy = {name: old + _NOISE * draw(old.shape).to(old.device) for name, old in weights}
        errors.append((_layer_outputs(victim.replica(noisy), ids) - clean).flatten(1).norm(dim=1))
    error = torch.stack(errors).mean(0)
    relative = error / clean.flatten(1).norm(dim=1)
    return Study(
        name="amplification",
        title=f"The error from N(0, {_NOISE}^2) noise on layer 0's weights, by depth",
        finding=f"From the first layer's output to the last's, the error's norm went from "
        f"{error[0]:.3g} to {error[-1]:.3g}. As a share of the states' own norm, it went from "
        f"{relative[0]:.1%} to {relative[-1]:.1%}.",
        columns=["layer", "error", "relative error"],
        rows=[
            [n, *pair] for n, pair in enumerate(zip(error.tolist(), relative.tolist(), strict=True))
        ],
        x="layer",
        y=["error"],
    )


def _tuning(campaign: Campaign, scope: Scope) -> Study:
    places = _places(campaign, scope.specs or [SOLID, "darknetz"])
    places += [] if scope.specs else [fitted_sap_dp(campaign.victim), campaign.deployment(FULL)]
    tuning = Tuning(campaign.context)
    rows: list[list[Any]] = [[p.name, tuning.loss(p), tuning.gain_kept(p)] for p in places]
    kept = ", ".join(f"{row[0]} {_percent(row[2])}" for row in rows)
    return Study(
        name="tuning",
        title="Fine-tuning quality by deployment",
        finding=f"Fine-tuning took the open model's held-out loss from {tuning.before:.3f} to "
        f"{tuning.open_loss:.3f}. The share of that gain kept: {kept}.",
        columns=["deployment", "held-out loss", "gain kept"],
        rows=rows,
        statistics={"loss_before": tuning.before, "open_loss": tuning.open_loss},
    )


_Kind = tuple[Callable[[Campaign, Scope], Study], AuditOptions]
_STUDIES: dict[str, _Kind] = {
    "depth": (_depth, AuditOptions(attacks=SEM)),
    "window": (_window, AuditOptions(attacks=SEM)),
    "epsilon": (_epsilon, AuditOptions(attacks=SEM)),
    "queries": (_queries, AuditOptions(attacks=SEM, queries=(8_000, 32_000, 128_000, 512_000))),
    "dd": (_dd, AuditOptions(attacks=FT_ALL, train_from=RANDOM)),
    "amplification": (_amplification, AuditOptions()),
    "tuning": (_tuning, AuditOptions()),
}


def find(name: str, scope: Scope) -> _Kind:
    """The study, and its own defaults for the options."""
    if name not in _STUDIES:
        raise SemiOpenError(f"There is no study {name!r}.", f"Use {', '.join(_STUDIES)}.")
    for option, is_unused in (
        ("epsilon", scope.epsilons and name != "epsilon"),
        ("window", scope.window is not None and (name != "window" or scope.specs)),
        ("layers or deployments", scope.specs and name in ("epsilon", "amplification")),
    ):
        if is_unused:
            raise SemiOpenError(f"{option} would do nothing in this study.", "Leave it out.")
    return _STUDIES[name]
