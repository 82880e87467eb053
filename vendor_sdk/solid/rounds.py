"""The samples between one look and the next, shared out among the ranks."""

from collections.abc import Sequence

import torch

from semiopen.vendor_sdk.jobs.ranks import Ranks
from semiopen.vendor_sdk.solid.scoring import SEEDS, Scorer


class Round:
    def __init__(
        self, samples: Sequence[list[int]], span: range, scorer: Scorer, ranks: Ranks | None
    ) -> None:
        self.span, self._ranks = span, ranks
        index, count = (ranks.index, ranks.count) if ranks else (0, 1)
        self._share = deal([len(samples[i]) for i in span], count)[index]
        self.blocks = scorer.blocks([samples[span[i]] for i in self._share])

    def joined(self, by_block: list[torch.Tensor]) -> torch.Tensor:
        """All ranks' losses [seeds, samples], from those of this rank's blocks."""
        losses = torch.zeros(len(SEEDS), len(self.span), dtype=torch.float64)
        if by_block:
            losses[:, self._share] = torch.hstack(by_block)
        # Adding zeros is exact, so every rank gets the same bits and takes the same decisions.
        return self._ranks.total(losses) if self._ranks else losses


def deal(lengths: Sequence[int], count: int) -> list[list[int]]:
    """Indexes into `lengths`, in `count` shares of about the same total."""
    shares: list[list[int]] = [[] for _ in range(count)]
    totals = [0] * count
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        lightest = totals.index(min(totals))
        shares[lightest].append(index)
        totals[lightest] += lengths[index]
    return [sorted(share) for share in shares]
