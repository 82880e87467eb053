"""The thief's table: a row for each token, corrected for what comes before it."""

from collections.abc import Callable

import torch
from torch.nn import functional

from semiopen.vendor_sdk.audit.table.fits import Examples, Linear, Means
from semiopen.vendor_sdk.audit.table.survey import Survey, weighed

_Inputs = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""What a fit sees of each token, from the ids [batch, length] and their rows [..., width]."""

_RECENT_TOKENS = 8
_ROWS_FOR_GUESSING = 4096
_TEXT_PENALTY, _GUESS_PENALTY = 2.0, 0.1
_TOKEN_DOUBT, _PAIR_DOUBT = 4.0, 1.5


class Table:
    """Gives what `depth` bottom layers add to layer 0's input, from the ids alone.

    Each correction is fitted to what the earlier ones still get wrong on the survey's text.
    """

    def __init__(
        self, survey: Survey, depth: int, needed: torch.Tensor, *, with_pairs: bool = True
    ) -> None:
        """`needed` has ids that will be looked up, since it is quicker to ask for many at once."""
        self._survey, self._depth, questions = survey, depth, survey.questions
        device = survey.victim.device
        self._opening = torch.zeros(survey.width, device=device)
        self._guess: Linear | None = None
        self._corrections: list[tuple[_Inputs, Linear | Means]] = []
        if not questions.asked:
            return
        is_whole = questions.asked >= len(questions.order)
        taught = questions.order[: 0 if is_whole else min(questions.asked, _ROWS_FOR_GUESSING)]
        firsts = questions.contexts[:, 0]
        tokens = torch.cat([needed.flatten(), questions.text.flatten(), taught, firsts]).unique()
        survey.prepare(depth, tokens[survey.times_asked[tokens] > 0])
        if len(taught):
            rows = survey.rows(depth, taught)
            weights = 1 / (rows.square().mean(-1, keepdim=True) + 1e-8)
            self._guess = Linear([(self._embedded(taught), rows, weights)], _GUESS_PENALTY)
        # The first token draws the attention of all the others, and its state is unlike theirs.
        self._opening = (survey.openings(depth) - self._rows(firsts)).mean(0)
        if len(questions.text):
            linear = Linear(self._errors(_neighbours), _TEXT_PENALTY)
            self._corrections.append((_neighbours, linear))
            for inputs, doubt in [(_token, _TOKEN_DOUBT), *[(_pair, _PAIR_DOUBT)] * with_pairs]:
                keys = inputs(questions.text, torch.empty(0))[:, 1:].to(device)
                means = Means(keys, self._errors(inputs), survey.width, doubt)
                self._corrections.append((inputs, means))

    @torch.no_grad()
    def __call__(self, ids: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        rows = self._rows(ids) * attended[..., None]
        is_first = (attended.cumsum(1) == 1)[..., None]
        return torch.where(is_first, rows + self._opening, self._corrected(ids, rows))

    def _corrected(self, ids: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return sum((fit(inputs(ids, rows)) for inputs, fit in self._corrections), rows)

    def _errors(self, inputs: _Inputs) -> Examples:
        for ids, answers in self._survey.text(self._depth):
            (added, weights), rows = weighed(answers), self._rows(ids)
            errors = added - self._corrected(ids, rows)
            yield _but_first(inputs(ids, rows)), _but_first(errors), _but_first(weights)

    def _rows(self, ids: torch.Tensor) -> torch.Tensor:
        """A token that the budget did not reach gets a guess from its embedding."""
        tokens, places = ids.cpu().unique(return_inverse=True)
        is_asked = self._survey.times_asked[tokens] > 0
        rows = self._opening.new_zeros(len(tokens), self._survey.width)
        if is_asked.any():
            rows[is_asked] = self._survey.rows(self._depth, tokens[is_asked])
        if self._guess:
            rows[~is_asked] = self._guess(self._embedded(tokens[~is_asked]))
        return rows[places]

    def _embedded(self, tokens: torch.Tensor) -> torch.Tensor:
        victim = self._survey.victim
        return _unit(victim.model.get_input_embeddings()(tokens.to(victim.device)))


def _neighbours(_: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Each token's row, the row before it, and the mean of the last few."""
    own = _unit(rows)
    totals = own.cumsum(1)
    recent = (_shifted(totals, 1) - _shifted(totals, 1 + _RECENT_TOKENS)) / _RECENT_TOKENS
    return torch.cat([own, _shifted(own, 1), recent], -1)


def _token(ids: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    return ids


def _pair(ids: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    return _shifted(ids, 1) << 32 | ids


def _shifted(values: torch.Tensor, steps: int) -> torch.Tensor:
    return torch.cat([torch.zeros_like(values[:, :steps]), values[:, :-steps]], 1)


def _unit(values: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(values, values.shape[-1:], eps=1e-12)


def _but_first(values: torch.Tensor) -> torch.Tensor:
    return values[:, 1:].flatten(0, 1)
