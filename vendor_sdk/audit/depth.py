"""Choosing the depth to seal by what attacks recover."""

from semiopen.formats.errors import RecoveryError
from semiopen.formats.manifest import Audit, DepthRecovery
from semiopen.vendor_sdk.audit.campaign import PAGE_FILE, Campaign
from semiopen.vendor_sdk.audit.deployments import FULL
from semiopen.vendor_sdk.audit.results import Run, Study
from semiopen.vendor_sdk.audit.summary import attacks_tried, exceeds, strongest
from semiopen.vendor_sdk.audit.tuning import Tuning
from semiopen.vendor_sdk.audit.verdict import LOWER_BOUND, general_caveats


def audited_depth(
    campaign: Campaign, limit: float, only: int | None, least: int
) -> tuple[int, Audit]:
    """The fewest layers, from `least` up, at which no attack passes `limit`, at any budget."""
    bench, tried = campaign.bench, dict[int, Run]()
    # Sealing what has shipped open cannot help. Below that, in order: recovery is not monotone.
    deepest = max(least, bench.shipped_depth or campaign.victim.depth - 1)
    for depth in range(least, deepest + 1) if only is None else [only]:
        place = campaign.deployment(f"bottom:{depth}")
        best = tried[depth] = strongest(campaign.attack([place], stop_above=limit))
        if best.ratio is None or not exceeds(best, limit):
            break
    if best.ratio is None or exceeds(best, limit):
        raise _no_depth(campaign, tried, limit)

    runs = campaign.runs_on(place.name)
    floor_runs = campaign.attack([campaign.deployment(FULL)], bench.settings.budgets[-1:])
    floor = strongest(floor_runs).ratio if floor_runs else None
    gain_kept = Tuning(bench).gain_kept(place)
    queries = max(run.query_tokens for run in runs)
    finding = (
        f"Depth {depth} is the least tried at which recovery stayed at or under {100 * limit:g}% "
        f"with {queries:,} query tokens."
    )
    statistics = {"fully_sealed_floor": floor, "fine_tuning_gain_kept": gain_kept}
    campaign.report(_table(tried, finding, statistics), about=place.name)
    return depth, Audit(
        max_recovery=limit,
        queries=queries,
        recovery=best.ratio,
        interval=best.interval,
        attack=best.attack,
        attacks=attacks_tried(runs),
        still_rising=any(run.still_rising for run in runs),
        query_budget=campaign.facts(place.name).query_budget,
        floor=floor,
        gain_kept=gain_kept,
        depths=[
            DepthRecovery(layers=layers, recovery=run.ratio or 0.0, attack=run.attack)
            for layers, run in tried.items()
        ],
        caveats=[
            LOWER_BOUND,
            *bench.caveats,
            *general_caveats(bench.settings, runs, bench.held_out.tokens),
        ],
    )


def _no_depth(campaign: Campaign, tried: dict[int, Run], limit: float) -> RecoveryError:
    depth, least = min(tried.items(), key=lambda item: item[1].ratio or 0)
    if least.ratio is None:
        finding = "The model predicts none of the held-out tokens, so recovery cannot be measured."
    else:
        subject = "No depth keeps" if len(tried) > 1 else f"Depth {depth} does not keep"
        finding = (
            f"{subject} recovery at or under {100 * limit:g}%. At depth {depth}, {least.attack} "
            f"still rebuilt {least.ratio:.1%}."
        )
    if shipped := campaign.bench.shipped_depth:
        finding += (
            f" These weights were packed at depth {shipped}, so sealing more cannot help. If that "
            "package never left you, pass --ignore-packed."
        )
    campaign.report(_table(tried, finding, {}))
    page = campaign.bench.workspace.output / PAGE_FILE
    return RecoveryError(finding, f"No package was written. See {page}.")


def _table(tried: dict[int, Run], finding: str, statistics: dict[str, float | None]) -> Study:
    return Study(
        name="pack",
        title="Recovery by depth. A depth's attacks end with the first that passes the limit",
        finding=finding,
        columns=["layers", "ratio", "attack"],
        rows=[[depth, run.ratio, run.attack] for depth, run in tried.items()],
        x="layers",
        y=["ratio"],
        statistics=statistics,
    )
