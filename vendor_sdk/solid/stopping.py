"""When enough samples have been scored to tell the sign of a mean."""

import math
from collections.abc import Sequence

ERROR_RATE = 0.01
FIRST_LOOK = 32


def looks(samples: int) -> list[int]:
    """The sample counts at which to test. Each look streams the model again, so they thin out."""
    counts = []
    count = FIRST_LOOK
    while count < samples:
        counts.append(count)
        count += count // 2
    return [*counts, samples]


def sign_is_settled(margins: Sequence[float], depth: int) -> bool:
    """Whether zero lies outside a confidence sequence for the mean of `margins`.

    This is the sequential t-test with a standard normal prior on the effect size. For normal
    data with mean zero its Bayes factor is a martingale, so by Ville's inequality it ever reaches
    1 / rate with probability at most `rate`, however often it is looked at. The depths' rates add
    up to less than ERROR_RATE.
    """
    count = len(margins)
    squares = math.fsum(margin * margin for margin in margins)
    if count < FIRST_LOOK or squares == 0:
        return False
    explained = math.fsum(margins) ** 2 / ((count + 1) * squares)
    log_bayes_factor = -(math.log(count + 1) + count * math.log1p(-explained)) / 2
    rate = ERROR_RATE / (depth * (depth + 1))
    return log_bayes_factor >= -math.log(rate)
