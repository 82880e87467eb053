"""Choosing the depth for `pack` by what attacks recover."""

from semiopen.formats.errors import RecoveryError
from semiopen.formats.package.manifest import Audit, DepthRecovery
from semiopen.vendor_sdk.audit.attacks.deployments import FULL
from semiopen.vendor_sdk.audit.report.summary import attacks_tried, strongest
from semiopen.vendor_sdk.audit.report.verdict import LOWER_BOUND, general_caveats
from semiopen.vendor_sdk.audit.results import Recommendation, Study
from semiopen.vendor_sdk.audit.running.campaign import PAGE_FILE, Campaign
from semiopen.vendor_sdk.audit.studies.recommendation import deepest_useful, recommend, search


def audited_depth(
    campaign: Campaign, limit: float, only: int | None, least: int
) -> tuple[int, Audit]:
    """The fewest layers, from `least` up, at which no attack passes `limit`, at any budget."""
    context, settings = campaign.context, campaign.context.settings
    deepest = only or max(least, deepest_useful(campaign))
    search(campaign, range(only or least, deepest + 1), limit)
    # Once an attack trains, the floor below trains every weight too.
    advice = recommend(campaign, limit, trains_all=settings.trains)
    chosen = advice.depths[-1]
    words = " ".join(campaign.headline(advice, limit))
    floor = _floor(campaign) if advice.passes else None
    statistics = {"fully_sealed_floor": floor, "fine_tuning_gain_kept": chosen.tuning_kept}
    campaign.report(_table(advice, words, statistics), advice)
    campaign.note_in_home()
    if not advice.passes or chosen.recovery is None:
        page = context.workspace.output / PAGE_FILE
        raise RecoveryError(words.removeprefix("Fail. "), f"No package was written. See {page}.")

    tried = campaign.strongest_by_depth()
    best = tried[chosen.layers]
    runs = campaign.runs_on(best.deployment)
    return chosen.layers, Audit(
        measure=settings.measure,
        max_recovery=limit,
        queries=max(run.query_tokens for run in runs),
        recovery=chosen.recovery,
        interval=best.recovery_interval,
        attack=best.attack,
        attacks=attacks_tried(runs),
        still_rising=any(run.still_rising for run in runs),
        query_budget=campaign.facts(best.deployment).query_budget,
        floor=floor,
        gain_kept=chosen.tuning_kept,
        depths=[
            DepthRecovery(layers=layers, recovery=run.recovery or 0.0, attack=run.attack)
            for layers, run in tried.items()
        ],
        caveats=[
            LOWER_BOUND,
            *context.caveats,
            *general_caveats(settings, runs, context.held_out.tokens),
        ],
    )


def _floor(campaign: Campaign) -> float | None:
    """What a thief gets with everything sealed, where a chosen attack applies to that."""
    settings = campaign.context.settings
    if not (settings.trains or settings.has_donor):
        return None
    runs = campaign.attack([campaign.deployment(FULL)], settings.budgets[-1:])
    return strongest(runs).recovery if runs else None


def _table(advice: Recommendation, finding: str, statistics: dict[str, float | None]) -> Study:
    return Study(
        name="pack",
        title="Recovery by depth. A depth's attacks end with the first that passes the limit",
        finding=finding,
        columns=["layers", "ratio", "attack"],
        rows=[[depth.layers, depth.recovery, depth.attack] for depth in advice.depths],
        x="layers",
        y=["ratio"],
        statistics=statistics,
    )
