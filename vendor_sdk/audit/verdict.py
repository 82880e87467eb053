"""An audit's result in plain sentences, which claim only what was measured."""

from collections.abc import Sequence

from semiopen.vendor_sdk.audit.attacks import ATTACKS, DONOR
from semiopen.vendor_sdk.audit.results import DeploymentResult, Run
from semiopen.vendor_sdk.audit.settings import Settings
from semiopen.vendor_sdk.audit.summary import attacks_tried, exceeds, strongest

LOWER_BOUND = "These are lower bounds: a better attack, or more data or compute, can rebuild more."

_FEW_TOKENS = 1000


def attack_words(run: Run) -> str:
    cost = f"{run.query_tokens:,} query tokens" if run.query_tokens else "no queries"
    return f"{run.label}, with {cost}"


def finding(place: DeploymentResult, runs: Sequence[Run], max_recovery: float | None) -> list[str]:
    best = strongest(runs)
    if best.ratio is None:
        return [
            "The model itself predicts none of the held-out tokens, so recovery cannot be measured."
        ]
    sentences = [
        f"A thief rebuilt {best.ratio:.0%} of the model's next-token accuracy with {place.name} "
        f"sealed ({attack_words(best)}), and matched its prediction on {best.agreement:.0%} of "
        "tokens."
    ]
    if rising := sorted({run.attack for run in runs if run.still_rising}):
        sentences.append(f"Still rising when training stopped: {', '.join(rising)}.")
    if max_recovery is not None:
        sentences.append(_against_the_limit(place, runs, max_recovery))
    return sentences


def _against_the_limit(place: DeploymentResult, runs: Sequence[Run], limit: float) -> str:
    best, words = strongest(runs), f"the limit of {100 * limit:g}%"
    standing = f"That is {'above' if exceeds(best, limit) else 'at or under'} {words}"
    if best.interval and best.interval[0] <= limit <= best.interval[1]:
        standing += ", though the limit lies within its interval"
    if place.query_budget is not None:
        return (
            f"{standing}. The attacks tried stayed under it, and levelled off, with up to "
            f"{place.query_budget:,} query tokens, counting all customers and honest use."
        )
    if exceeds(best, limit):
        return f"{standing}."
    reason = "no attack both learnt at a searched rate and stayed clearly under it"
    if any(run.still_rising for run in runs):
        reason = "training had not levelled off"
    return f"{standing}, but no query budget is given, since {reason}."


def general_caveats(settings: Settings, runs: Sequence[Run], held_out_tokens: int) -> list[str]:
    tried = attacks_tried(runs)
    untried = [name for name in ATTACKS if name not in tried and name != DONOR]
    caveats = {
        f"Attacks not tried: {', '.join(untried)}.": untried,
        "No donor was tried. Give any public base model or earlier release as --donor.": (
            not settings.donors
        ),
        "A donor close to the victim can score as well on plain text without being it, so read "
        "its agreement too.": settings.donors,
        "Only text was scored, so ADR equals the ratio. --eval and --task add benchmarks.": (
            not settings.benchmarks
        ),
        "The limit applies to the ratio on text. The benchmarks did not count toward it.": (
            settings.benchmarks and settings.max_recovery is not None
        ),
        "No attack was trained, so this says nothing of a thief who queries.": not any(
            run.train_tokens for run in runs
        ),
        "Layers that earlier packages left open were not counted as known.": settings.ignore_packed,
        "One seed was run, so intervals cover only the choice of held-out text.": (
            len(settings.seeds) == 1 and any(run.train_tokens for run in runs)
        ),
        "The learning rate was not searched, and an untuned one flatters the seal.": any(
            run.train_tokens and not run.rates_tried for run in runs
        ),
        f"Only {held_out_tokens:,} tokens were held out.": held_out_tokens < _FEW_TOKENS,
    }
    return [caveat for caveat, applies in caveats.items() if applies and runs]
