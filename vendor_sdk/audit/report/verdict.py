"""An audit's result in plain sentences, which claim only what was measured."""

import math
from collections.abc import Sequence

from semiopen.formats.package.manifest import MEASURED, Measure
from semiopen.vendor_sdk.audit.attacks.deployments import FULL
from semiopen.vendor_sdk.audit.attacks.recipes import ATTACKS, DONOR, TABLE
from semiopen.vendor_sdk.audit.report.summary import attacks_tried, exceeds, strongest
from semiopen.vendor_sdk.audit.results import DeploymentResult, Run
from semiopen.vendor_sdk.audit.settings import AuditSettings

LOWER_BOUND = "These are lower bounds: a better attack, or more data or compute, can rebuild more."

_FEW_TOKENS = 1000
_UNMEASURED: dict[Measure, str] = {
    "ratio": "The model itself predicts none of the held-out tokens",
    "adr": "The model itself is not clearly above chance on any of the benchmarks",
    "gain": "There is no improvement to measure: on the held-out text the model is not clearly "
    "better than its base",
}
_MESSAGE_TOKENS = 500
_TEAM_TOKENS_A_DAY = 8 * 100 * _MESSAGE_TOKENS


def unmeasured(measure: Measure) -> str:
    return f"{_UNMEASURED[measure]}, so recovery cannot be measured."


def beside_honest_use(tokens: int) -> str:
    if not tokens:
        return "The thief sent no queries, so no licence's allowance would have stopped it."
    days = tokens / _TEAM_TOKENS_A_DAY
    time = "within a day" if days <= 1 else f"in about {math.ceil(days):,} days"
    messages = math.ceil(tokens / _MESSAGE_TOKENS)
    return (
        f"The thief sent {tokens:,} tokens, which fit in {messages:,} "
        f"chat message{'s' * (messages > 1)} of {_MESSAGE_TOKENS} tokens with the reply. Eight "
        f"honest users, each sending 100 such messages a day, use that {time}."
    )


def finding(
    place: DeploymentResult, runs: Sequence[Run], measure: Measure, max_recovery: float | None
) -> list[str]:
    best = strongest(runs)
    if best.recovery is None:
        return [unmeasured(measure)]
    is_plain = place.name == FULL or place.name.startswith("bottom:")
    sealed = place.description.lower() if is_plain else place.name
    cost = f"{best.query_tokens:,} query tokens" if best.query_tokens else "no queries"
    sentences = [
        f"A thief rebuilt {best.recovery:z.0%} of {MEASURED[measure]}, with {sealed} sealed.",
        f"The strongest attack there was {best.label}, with {cost}, and its copy made the model's "
        f"own prediction at {best.agreement:.0%} of tokens.",
    ]
    if rising := sorted({run.attack for run in runs if run.still_rising}):
        sentences.append(f"Still rising when training stopped: {', '.join(rising)}.")
    if max_recovery is not None:
        sentences.append(_against_the_limit(place, runs, max_recovery))
    return sentences


def _against_the_limit(place: DeploymentResult, runs: Sequence[Run], limit: float) -> str:
    best, words = strongest(runs), f"the limit of {100 * limit:g}%"
    standing = f"Recovery is {'above' if exceeds(best, limit) else 'at or under'} {words}"
    if (interval := best.recovery_interval) and interval[0] <= limit <= interval[1]:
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
    elif not any(run.train_tokens for run in runs):
        reason = "no attack was trained"
    return f"{standing}, but no query budget is given, since {reason}."


def general_caveats(
    settings: AuditSettings, runs: Sequence[Run], held_out_tokens: int
) -> list[str]:
    tried = attacks_tried(runs)
    untried = [name for name in ATTACKS if name not in tried and name != DONOR]
    limit = settings.max_recovery if settings.measure == "adr" else None
    passed = [run for run in runs if limit and not exceeds(run, limit)]
    scores = (each for run in passed for each in run.benchmarks[1:])
    over = sorted({each.name for each in scores if (each.corrected or 0) > (limit or 0)})
    caveats = {
        f"A replica whose mean was within the limit went over it on {', '.join(over)}.": over,
        "Training did not start from the table, which is often the strongest start.": (
            settings.trains and TABLE not in settings.starts
        ),
        f"Attacks not tried: {', '.join(untried)}.": untried,
        "No donor was tried. Give any public base model or earlier release as --donor.": (
            not settings.has_donor
        ),
        "A donor close to the victim can score as well on plain text without being it, so read "
        "its agreement too, or use --measure gain.": (
            settings.has_donor and settings.measure != "gain"
        ),
        # Said here too, since release 0.1 shows any audit's recovery as next-token accuracy.
        f"Recovery is a share of {MEASURED[settings.measure]}.": settings.measure != "ratio",
        "Only text was scored, so ADR equals the ratio. --eval and --task add benchmarks.": (
            not settings.benchmarks
        ),
        "The limit applies to text alone. --measure adr applies it to the benchmarks.": (
            settings.benchmarks and settings.max_recovery and settings.measure != "adr"
        ),
        "No attack was trained, and a thief who trains can rebuild much more.": not any(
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
