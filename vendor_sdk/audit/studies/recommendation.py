"""How deep to seal: what each depth withstands, and what it costs."""

import itertools

from semiopen.vendor_sdk.audit.attacks import recipes
from semiopen.vendor_sdk.audit.attacks.models import Victim
from semiopen.vendor_sdk.audit.report.summary import exceeds, strongest
from semiopen.vendor_sdk.audit.results import DepthTradeOff, Recommendation
from semiopen.vendor_sdk.audit.running.campaign import Campaign
from semiopen.vendor_sdk.audit.studies.tuning_gain import Tuning
from semiopen.vendor_sdk.sealing.depths import deepest_seal


def deepest_useful(campaign: Campaign) -> int:
    """Sealing what has shipped open cannot help."""
    return campaign.context.shipped_depth or deepest_seal(campaign.victim.checkpoint.config)


def search(campaign: Campaign, depths: range, limit: float) -> None:
    """Attack these depths until one holds. They go in order, as recovery does not always fall."""
    campaign.context.tables.expected.update(depths)
    for depth in depths:
        best = strongest(campaign.attack([campaign.deployment(depth)], stop_above=limit))
        if best.recovery is None or not exceeds(best, limit):
            return


def recommend(
    campaign: Campaign, limit: float, judged: int | None = None, *, trains_all: bool = False
) -> Recommendation:
    """From the depths that were attacked. By default it judges the best of them.

    Fine-tuning takes four times the model's memory. So a large model is tuned only if that is
    needed anyway, by an attack or by a caller that `trains_all` of its weights.
    """
    runs = campaign.strongest_by_depth()
    # An attack that breaks one depth also works on any shallower one.
    holding = list(itertools.takewhile(lambda d: not exceeds(runs[d], limit), reversed(runs)))
    layers = min(holding, default=None)
    judged = judged or layers or max(runs)
    near = {min(runs), (min(runs) + max(runs)) // 2, layers or max(runs)}
    has_room = trains_all or any(map(recipes.trains_all, campaign.context.settings.attacks))
    kept = _tuning_kept(campaign, near, has_room or campaign.victim.is_small)
    return Recommendation(
        passes=judged in holding,
        judged=judged,
        layers=layers,
        is_deepest=max(runs) >= deepest_useful(campaign),
        depths=[
            DepthTradeOff(
                layers=depth,
                recovery=run.recovery,
                attack=run.label,
                query_tokens=run.query_tokens,
                tuning_kept=kept.get(depth),
                enclave_share=_enclave_share(campaign.victim, depth),
            )
            for depth, run in runs.items()
        ],
    )


def _tuning_kept(campaign: Campaign, near: set[int], has_room: bool) -> dict[int, float | None]:
    """At the attacked depths that are nearest to these, since each takes a run of fine-tuning."""
    context, runs = campaign.context, campaign.strongest_by_depth()
    if any(run.recovery is None for run in runs.values()):
        return {}
    if not has_room:
        context.caveats.append(
            "Fine-tuning was not measured, since that needs four times the model's memory. "
            "`semiopen study tuning` measures it."
        )
        return {}
    tuning = Tuning(context)
    depths = sorted({min(runs, key=lambda depth: abs(depth - each)) for each in near})
    return {depth: tuning.gain_kept(campaign.deployment(depth)) for depth in depths}


def _enclave_share(victim: Victim, depth: int) -> float:
    """A token meets each weight of the layers and the head once. The embedding is a lookup."""
    head = victim.model.get_output_embeddings().weight.numel()
    counted = victim.inventory.sealed_parameters
    return float(counted(depth) / (counted(victim.depth) + head))
