"""An audit's options, checked and read before any model is fetched."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from semiopen.formats.errors import SemiOpenError
from semiopen.formats.files import StrPath
from semiopen.runtime.arguments import as_list
from semiopen.vendor_sdk.audit.attacks import ATTACKS, DONOR, ROW_LENGTH, Preset
from semiopen.vendor_sdk.audit.benchmarks import Benchmark, harness_benchmarks, read_eval
from semiopen.vendor_sdk.counts import read_count
from semiopen.vendor_sdk.ranks import Ranks
from semiopen.vendor_sdk.samples import read_samples
from semiopen.vendor_sdk.solid.scoring import SEEDS

_MAX_QUERIES = 10**9
_MAX_SEEDS = 20


@dataclass(frozen=True)
class Settings:
    attacks: list[str]
    donors: list[StrPath]
    budgets: list[int]  # Ascending.
    train_tokens: int | None
    data: list[StrPath]
    samples: list[str]  # Empty when there is no data.
    eval_names: list[str]
    eval_samples: list[str]
    eval_tokens: int
    benchmarks: list[Benchmark]
    seeds: list[int]
    preset: Preset
    learning_rate: float | None
    batch_size: int | None
    length: int
    max_recovery: float | None
    ignore_packed: bool
    ranks: Ranks

    @classmethod
    def read(
        cls,
        *,
        attacks: str | Sequence[str] = (),
        donors: StrPath | Sequence[StrPath] = (),
        queries: int | str | Sequence[int | str] = (),
        train_tokens: int | str | None = None,
        data: StrPath | Sequence[StrPath] = (),
        eval: StrPath | Sequence[StrPath] = (),
        eval_tokens: int | str = 4096,
        eval_items: int = 500,
        tasks: str | Sequence[str] = (),
        allow_code_execution: bool = False,
        seeds: int = 1,
        preset: str = "tuned",
        learning_rate: float | None = None,
        batch_size: int | None = None,
        length: int | None = None,
        max_recovery: float | None = None,
        ignore_packed: bool = False,
        device: str | None = None,
    ) -> "Settings":
        donor_list: list[StrPath] = as_list(donors)
        paths: list[StrPath] = as_list(data)
        eval_paths: list[StrPath] = as_list(eval)
        typed: list[int | str] = as_list(queries)
        budgets = sorted({read_count(each, "queries", least=0) for each in typed or ["128k"]})
        chosen, ranks = _attacks(as_list(attacks), bool(donor_list)), Ranks(device)
        for is_wrong, rule in (
            (budgets[-1] > _MAX_QUERIES, "queries may be at most 1B"),
            (not 1 <= seeds <= _MAX_SEEDS, f"seeds must be from 1 to {_MAX_SEEDS}"),
            (preset not in ROW_LENGTH, "preset must be tuned or paper"),
            (eval_items < 1, "eval_items must be at least 1"),
            (length is not None and length < 4, "length must be at least 4"),
            (
                not (learning_rate is None or 0 < learning_rate <= 1),
                "learning_rate must be in (0, 1]",
            ),
            (
                not (max_recovery is None or 0 < max_recovery < 1),
                "max_recovery must be above 0 and below 1, such as 0.5",
            ),
            (
                batch_size is not None and (batch_size < 1 or batch_size % ranks.count > 0),
                f"batch_size must be a positive multiple of the {ranks.count} processes",
            ),
        ):
            if is_wrong:
                raise SemiOpenError(f"{rule}.")
        eval_samples, benchmarks = read_eval(eval_paths, eval_items)
        task_list: list[str] = [tasks] if isinstance(tasks, str) else list(tasks)
        if task_list:
            benchmarks += harness_benchmarks(task_list, eval_items, allow_code_execution)
        return cls(
            attacks=chosen,
            donors=donor_list,
            budgets=budgets,
            train_tokens=None
            if train_tokens is None
            else read_count(train_tokens, "train_tokens", least=0),
            data=paths,
            samples=read_samples(paths),
            eval_names=[os.path.basename(path) for path in eval_paths],
            eval_samples=eval_samples,
            eval_tokens=read_count(eval_tokens, "eval_tokens", least=2),
            benchmarks=benchmarks,
            seeds=[*SEEDS, *range(_MAX_SEEDS)][:seeds],
            preset=cast(Preset, preset),
            learning_rate=learning_rate,
            batch_size=batch_size,
            length=length or ROW_LENGTH[cast(Preset, preset)],
            max_recovery=max_recovery,
            ignore_packed=ignore_packed,
            ranks=ranks,
        )


def _attacks(asked: list[str], has_donor: bool) -> list[str]:
    asked = [name.lower() for name in asked]
    if unknown := [name for name in asked if name not in ATTACKS]:
        raise SemiOpenError(f"There is no attack {unknown[0]!r}.", f"Use {', '.join(ATTACKS)}.")
    if DONOR in asked and not has_donor:
        raise SemiOpenError(
            "The donor attack needs a donor.", "Add --donor with the base, or an earlier release."
        )
    wanted = {*(asked or ATTACKS), DONOR} - (set() if has_donor else {DONOR})
    return [name for name in ATTACKS if name in wanted]
