"""The results in words: a line for the terminal, and the page of the manual."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import transformers

from benchmarks.families.catalogue import DECODER, MEANINGS, WRAPPER
from benchmarks.families.results import CRASHED, REFUSED, SAME, WRONG, Result
from benchmarks.families.sealed import TOLERANCE
from benchmarks.families.stock import NEW_TOKENS, PROMPT_LENGTH

_ENGINES = {"torch": "torch", "onnx": "ONNX"}
_PAGE = Path(__file__).with_name("page.md")


def line(family: str, result: Result) -> str:
    return "\t".join([family, result.kind, *_verdicts(result), _note(result)])


def summary(results: Mapping[str, Result]) -> str:
    built = [result for result in results.values() if not result.unbuilt]
    decoders = [result for result in built if result.kind in (DECODER, WRAPPER)]
    on_torch, on_onnx = (_count(decoders, engine)[SAME] for engine in _ENGINES)
    tried_onnx = any("onnx" in result.outcomes for result in decoders)
    verdicts = sum((_count(built, engine) for engine in _ENGINES), Counter())
    share = on_torch / max(len(decoders), 1)
    words = (
        f"Of {len(results)} families, {len(built)} build, and {len(decoders)} of those are decoder "
        f"families. On torch, {on_torch} of these ({share:.0%}) give the "
        f"stock tokens{f', and on ONNX {on_onnx} do' if tried_onnx else ''}. Among all families, "
        f"{verdicts[WRONG] or 'none'} gave wrong tokens and {verdicts[CRASHED] or 'none'} crashed."
    )
    return textwrap.fill(words, 100)


def page(results: Mapping[str, Result], layers: int) -> str:
    counts = []
    for kind, meaning in MEANINGS.items():
        group = [result for result in results.values() if result.kind == kind]
        built = sum(not result.unbuilt for result in group)
        on_torch, on_onnx = (_count(group, engine) for engine in _ENGINES)
        row = [len(group), built, on_torch[SAME], on_onnx[SAME], on_torch[REFUSED]]
        counts.append([kind, meaning, *map(str, row)])
    families = [
        [f"`{family}`", result.kind, *_verdicts(result), _note(result)]
        for family, result in sorted(results.items())
    ]
    return _PAGE.read_text().format(
        version=transformers.__version__,
        summary=summary(results),
        layers=layers,
        prompt=PROMPT_LENGTH,
        new=NEW_TOKENS,
        tolerance=TOLERANCE,
        counts=_markdown(["Kind", "Rule", "Families", "Built", "torch", "ONNX", "Refused"], counts),
        families=_markdown(["Family", "Kind", "torch", "ONNX", "Reason or note"], families),
    )


def _count(results: Iterable[Result], engine: str) -> Counter[str | None]:
    return Counter(result.verdict(engine) for result in results)


def _verdicts(result: Result) -> list[str]:
    if result.unbuilt:
        return ["not built", ""]
    return [
        result.verdict(engine) or ("untried" if result.awaits([engine]) else "")
        for engine in _ENGINES
    ]


def _note(result: Result) -> str:
    notes = [result.unbuilt, *(outcome.reason for outcome in result.outcomes.values())]
    if result.stock_lacks:
        notes.append(f"The stock model fails in {' and '.join(result.stock_lacks)} decoding.")
    return " ".join(" ".join(notes).split())


def _markdown(heads: list[str], rows: list[list[str]]) -> str:
    def row(cells: list[str]) -> str:
        escaped = (re.sub(r"[|\[\]*]", r"\\\g<0>", cell).replace("<", "&lt;") for cell in cells)
        return f"| {' | '.join(escaped)} |"

    return "\n".join([row(heads), "|---" * len(heads) + "|", *map(row, rows)])
