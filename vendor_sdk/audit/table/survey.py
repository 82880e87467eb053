"""The sealed layers' answers to a table's questions, computed only as they are needed."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from semiopen.formats.files import require_room
from semiopen.runtime.architecture.spans import intercepting
from semiopen.runtime.architecture.stack import layer_input
from semiopen.vendor_sdk.audit.attacks.models import Victim
from semiopen.vendor_sdk.audit.attacks.precision import thiefs_precision
from semiopen.vendor_sdk.audit.attacks.stored import Stored
from semiopen.vendor_sdk.audit.table.questions import Questions
from semiopen.vendor_sdk.jobs.progress import Progress

_VALUES_AT_ONCE = 1 << 21  # Tokens times width. Enough that reading a layer is a small part.


def weighed(answers: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Split stored answers into what was added [..., width] and its weight [..., 1]."""
    return answers[..., :-1], answers[..., -1:]


class Survey:
    """All that a table learns from the victim: what the bottom layers add to layer 0's input.

    A thief can compute that input, which holds any learned position, so it is not tabled. Each
    answer has a weight of one over its mean square, since a few states are a hundred times the
    others' size. No row depends on another, so those never computed change no score.
    """

    def __init__(
        self,
        victim: Victim,
        questions: Questions,
        expected: Collection[int],
        folder: Path | None,
        progress: Progress,
    ) -> None:
        """One pass answers for several of the `expected` depths, which will be asked in order."""
        self.victim, self.questions, self.times_asked = victim, questions, questions.times_asked()
        self.width = victim.width
        self.tokens_at_once = min(4096, max(256, _VALUES_AT_ONCE // self.width))
        self._expected, self._progress = expected, progress
        self._most_depths = victim.depth
        if folder and (text_bytes := 4 * (self.width + 1) * questions.text.numel()):
            hint = "Lower --queries, or move the output (-o) to another disk."
            # A depth's rows, and those of an audit's other tables, may take as much again or more.
            self._most_depths = require_room(folder, text_bytes, hint) // (4 * text_bytes)
        self._stored: defaultdict[tuple[int, str], Stored] = defaultdict(lambda: Stored(folder))

    def prepare(self, depth: int, tokens: torch.Tensor) -> None:
        """Compute the rows that are missing, of tokens that the questions include."""
        if missing := self._missing(depth, "rows", tokens.tolist()):
            depths = self._depths(depth)
            cache = self._ask_contexts(depths)
            step = max(1, self.tokens_at_once // len(self.questions.contexts))
            for start in range(0, len(missing), step):
                self._progress(f"Asking layer {depths[-1]} about tokens", start, len(missing))
                self._ask_rows(depths, missing[start : start + step], cache)

    def rows(self, depth: int, tokens: torch.Tensor) -> torch.Tensor:
        """[tokens, width]: each one's mean over the contexts that it was asked after."""
        self.prepare(depth, tokens)
        return self._stored[depth, "rows"].read(tokens.tolist()).to(self.victim.device)

    def openings(self, depth: int) -> torch.Tensor:
        """[contexts, width]: the answer for each context's first token."""
        keys = list(range(len(self.questions.contexts)))
        if self._missing(depth, "openings", keys):
            self._ask_contexts(self._depths(depth))
        return weighed(self._stored[depth, "openings"].read(keys))[0].to(self.victim.device)

    def text(self, depth: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Batches of the text's ids [rows, length], and answers [rows, length, width + 1]."""
        text, depths = self.questions.text, self._depths(depth)
        step = max(1, self.tokens_at_once // text.shape[1])
        for start in range(0, len(text), step):
            ids = text[start : start + step].to(self.victim.device)
            keys = list(range(start, start + len(ids)))
            if self._missing(depth, "text", keys):
                self._progress(f"Asking layer {depths[-1]} about text", start, len(text))
                self._ask(ids, depths, functools.partial(self._keep, "text", keys))
            yield ids, self._stored[depth, "text"].read(keys).to(ids.device)

    def close(self) -> None:
        while self._stored:
            self._stored.popitem()[1].close()

    def _depths(self, depth: int) -> list[int]:
        """Going at most twice as deep as is needed bounds both the waste and the repeats."""
        for key in [key for key in self._stored if key[0] < depth]:
            self._stored.pop(key).close()
        deeper = sorted(each for each in self._expected if depth < each <= 2 * depth)
        return [depth, *deeper][: max(1, self._most_depths)]

    def _missing(self, depth: int, kind: str, keys: list[int]) -> list[int]:
        return [key for key in keys if key not in self._stored[depth, kind].slots]

    def _keep(self, kind: str, keys: Iterable[int], depth: int, answers: torch.Tensor) -> None:
        self._stored[depth, kind].write(keys, answers)

    def _ask_contexts(self, depths: list[int]) -> Any:
        contexts = self.questions.contexts.to(self.victim.device)

        def keep(depth: int, answers: torch.Tensor) -> None:
            self._keep("openings", range(len(contexts)), depth, answers[:, 0])

        return self._ask(contexts, depths, keep, use_cache=True)

    def _ask_rows(self, depths: list[int], tokens: list[int], cache: Any) -> None:
        ids = torch.tensor(tokens)
        is_asked = torch.arange(len(self.questions.contexts)) < self.times_asked[ids, None]
        which, context = is_asked.to(self.victim.device).nonzero().T  # Each [questions].

        def keep(depth: int, answers: torch.Tensor) -> None:
            added, weight = weighed(answers[:, 0])
            sums = answers.new_zeros(len(tokens), self.width + 1)
            total, weights = weighed(
                sums.index_add_(0, which, torch.hstack([added * weight, weight]))
            )
            self._keep("rows", tokens, depth, total / weights)

        def after_context(
            index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any
        ) -> Any:
            # Each question gets its context's cache for one layer at a time, to save memory.
            shared = cache.layers[index]
            cache.layers[index] = copy.deepcopy(shared)
            cache.layers[index].reorder_cache(context)
            try:
                return forward(*args, **kwargs)
            finally:
                cache.layers[index] = shared

        with intercepting(self.victim.stack, range(depths[-1]), after_context):
            self._ask(ids.to(which.device)[which, None], depths, keep, cache=cache, use_cache=True)

    @torch.no_grad()
    def _ask(
        self,
        ids: torch.Tensor,
        depths: list[int],
        keep: Callable[[int, torch.Tensor], None],
        **caching: Any,
    ) -> Any:
        entries: list[torch.Tensor] = []

        def tap(depth: int, output: torch.Tensor) -> torch.Tensor:
            weight = 1 / (output.flatten(2).square().mean(-1, keepdim=True) + 1e-8)
            keep(depth, torch.cat([(output - entries[0]).flatten(2), weight], -1))
            return output

        taps = {self.victim.layer_path(d - 1): functools.partial(tap, d) for d in depths}
        noting_entry = self.victim.stack.layers[0].register_forward_pre_hook(
            lambda _, args, kwargs: entries.append(layer_input(args, kwargs).clone()),
            with_kwargs=True,
        )
        with noting_entry, thiefs_precision(self.victim):
            return self.victim.run(ids, taps, **caching)
