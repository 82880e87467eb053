"""Choosing among several enclaves: the one that holds a sequence's prefix, or the least busy."""

import bisect
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property

from semiopen.runtime.client.sequences.prefixes import Prefixes
from semiopen.runtime.client.sequences.spans import Want, common_length

_FEW_TOKENS = 16  # Unrelated prompts often start with so many in common.
_WORTH_A_COPY = 4  # So many more live sequences justify paying for a shared prefix once more.


class _Place:
    def __init__(self, prefixes: Prefixes) -> None:
        self.prefixes = prefixes
        self.load = len(prefixes.live)
        self.wants: list[Want] = []

    @cached_property
    def in_use(self) -> dict[Hashable, list[bytes]]:
        """The sorted tokens of each scope's live sequences, and of those newly placed here."""
        by_scope = defaultdict(list)
        for held in self.prefixes.live.values():
            by_scope[held.scope].append(held.tokens)
        for each in by_scope.values():
            each.sort()
        return by_scope

    def shared_with_live(self, want: Want) -> int:
        ordered = self.in_use[want.scope]
        place = bisect.bisect(ordered, want.tokens)
        beside = ordered[max(0, place - 1) : place + 1]
        return max((common_length(each, want.tokens) for each in beside), default=0)


def place(wants: Sequence[Want], enclaves: Sequence[Prefixes]) -> list[list[Want]]:
    """The wants of each enclave. A live sequence stays where it is."""
    places = [_Place(prefixes) for prefixes in enclaves]
    for want in wants:
        for chosen in places:
            if want.key in chosen.prefixes.live:
                break
        else:
            chosen = _best(want, places)
            chosen.load += 1
            bisect.insort(chosen.in_use[want.scope], want.tokens)
        chosen.wants.append(want)
    return [each.wants for each in places]


def _best(want: Want, places: list[_Place]) -> _Place:
    shared = {each: each.shared_with_live(want) for each in places}
    held = {each: max(shared[each], each.prefixes.longest(want)[1]) for each in places}
    fullest = max(places, key=lambda each: (held[each], -each.load))

    def is_as_good(other: _Place) -> bool:
        if held[fullest] - held[other] <= _FEW_TOKENS:
            return True
        # A chat's own history is never paid for again, but a popular system prompt is.
        is_popular = held[fullest] - shared[fullest] <= _FEW_TOKENS
        return is_popular and fullest.load - other.load >= _WORTH_A_COPY

    return min(filter(is_as_good, places), key=lambda each: (each.load, -held[each]))
