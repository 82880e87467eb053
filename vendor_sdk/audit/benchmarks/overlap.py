"""Keeps scored text out of the queries, so that a replica cannot score by rote."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator

_RUN = 13
_SHORTEST_ITEM = 6
# Thai, Lao, Myanmar, Khmer, kana and Han mark no word ends, so each letter counts as a word.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U000323af"
_WORD = re.compile(rf"(?=\w)[{_UNSPACED}]|[^\W_{_UNSPACED}]+")


def without_overlap(samples: list[str], scored: Iterable[str]) -> list[str]:
    """Return the samples that neither equal, quote nor contain a scored text, in order."""
    wholes: set[str] = set()
    runs: set[int] = set()
    lengths: defaultdict[int, set[int]] = defaultdict(set)  # Of the runs, by their first words.
    for text in scored:
        words = _words(text)
        wholes.add(_whole(words, text))
        if len(words) >= _SHORTEST_ITEM:
            length = min(len(words), _RUN)
            if length < _RUN:
                lengths[hash(words[:_SHORTEST_ITEM])].add(length)
            runs.update(_hashes(words, length))

    def overlaps(sample: str) -> bool:
        words = _words(sample)
        return (
            _whole(words, sample) in wholes
            or not runs.isdisjoint(_hashes(words, _RUN))
            or any(
                hash(words[start : start + length]) in runs
                for start, opening in enumerate(_hashes(words, _SHORTEST_ITEM))
                for length in lengths.get(opening, ())
            )
        )

    return [sample for sample in samples if not overlaps(sample)]


def _words(text: str) -> tuple[str, ...]:
    text = unicodedata.normalize("NFKC", text).casefold()
    if not text.isascii():
        # \w leaves out vowel signs and soft hyphens, which would cut words into pieces.
        text = "".join(c for c in text if unicodedata.category(c) not in ("Mn", "Mc", "Cf"))
    return tuple(_WORD.findall(text))


def _whole(words: tuple[str, ...], text: str) -> str:
    return "".join(words or text.split())


def _hashes(words: tuple[str, ...], length: int) -> Iterator[int]:
    # Hashes take less memory than runs, and a collision only costs one query sample.
    return (hash(words[start : start + length]) for start in range(len(words) - length + 1))
