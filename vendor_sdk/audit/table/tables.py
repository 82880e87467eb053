"""An audit's tables, which share the answers that they can."""

from collections.abc import Callable
from pathlib import Path

import torch

from semiopen.vendor_sdk.audit.attacks.models import Victim
from semiopen.vendor_sdk.audit.attacks.token_rows import Encoder
from semiopen.vendor_sdk.audit.table.questions import Questions, plan_questions
from semiopen.vendor_sdk.audit.table.survey import Survey
from semiopen.vendor_sdk.audit.table.token_table import Table
from semiopen.vendor_sdk.jobs.progress import Progress

# Training makes better use of queries than a finer table does.
_TRAINING_CONTEXTS, _TRAINING_TEXT = 2, 64_000


class Tables:
    def __init__(
        self,
        victim: Victim,
        encoder: Encoder,
        text: Callable[[int], list[list[int]]],
        folder: Path,
        progress: Progress,
    ) -> None:
        """`text` gives as many of the thief's samples as hold some number of tokens."""
        self._victim, self._encoder, self._text = victim, encoder, text
        self._folder, self._progress = folder, progress
        self.expected: set[int] = set()  # Depths that are likely to be asked for.
        self._surveys: dict[tuple[int, bool], Survey] = {}
        self._for_training: dict[tuple[int, int], Table] = {}

    def questions(self, budget: int, *, for_training: bool = False) -> Questions:
        return self._survey(budget, for_training).questions

    def whole(self, depth: int, budget: int, needed: torch.Tensor) -> Table:
        return Table(self._survey(budget, False), depth, needed)

    def for_training(self, depth: int, budget: int, queries: torch.Tensor) -> Table:
        """It has no pairs, which would learn by rote the very text that is then trained on."""
        if (depth, budget) not in self._for_training:
            needed = queries[: budget // self._encoder.length]
            table = Table(self._survey(budget, True), depth, needed, with_pairs=False)
            self._for_training = {(depth, budget): table}
        return self._for_training[depth, budget]

    def close(self) -> None:
        for survey in self._surveys.values():
            survey.close()

    def _survey(self, budget: int, for_training: bool) -> Survey:
        if (budget, for_training) not in self._surveys:
            text = self._text(max(budget, _TRAINING_TEXT))
            if for_training:
                limits = {"most_text": _TRAINING_TEXT, "most_contexts": _TRAINING_CONTEXTS}
                questions = plan_questions(self._encoder, text, budget // 2, **limits)
            else:
                questions = plan_questions(self._encoder, text, budget)
            self._surveys[budget, for_training] = Survey(
                self._victim, questions, self.expected, self._folder, self._progress
            )
        return self._surveys[budget, for_training]
