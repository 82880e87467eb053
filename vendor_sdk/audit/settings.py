"""An audit's options, checked and read before any model is fetched."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from semiopen.formats.arguments import as_list
from semiopen.formats.counts import read_count
from semiopen.formats.errors import SemiOpenError
from semiopen.formats.files import StrPath
from semiopen.formats.package.manifest import MEASURED, Measure
from semiopen.vendor_sdk.audit.attacks.recipes import (
    ATTACKS,
    DONOR,
    RANDOM,
    ROW_LENGTH,
    STARTS,
    TRAINED,
    Preset,
)
from semiopen.vendor_sdk.audit.benchmarks.eval_files import read_eval
from semiopen.vendor_sdk.audit.benchmarks.harness import harness_benchmarks
from semiopen.vendor_sdk.jobs.ranks import Ranks
from semiopen.vendor_sdk.samples import read_samples
from semiopen.vendor_sdk.solid.scoring import SEEDS

_MAX_QUERIES = 10**9
_MAX_SEEDS = 20


@dataclass(frozen=True, kw_only=True)
class AuditOptions:
    """The keywords that `audit`, `study` and `pack` share, as given. `audit` explains each."""

    attacks: str | Sequence[str] = ()
    train_from: str | Sequence[str] = ()
    donors: StrPath | Sequence[StrPath] = ()
    private_base: bool = False
    queries: int | str | Sequence[int | str] = ()
    train_tokens: int | str | None = None
    data: StrPath | Sequence[StrPath] = ()
    eval: StrPath | Sequence[StrPath] = ()
    eval_tokens: int | str = 4096
    eval_items: int = 500
    tasks: str | Sequence[str] = ()
    allow_code_execution: bool = False
    seeds: int = 1
    preset: Preset = "tuned"
    learning_rate: float | None = None
    batch_size: int | None = None
    length: int | None = None
    max_recovery: float | None = None
    measure: Measure = "ratio"
    ignore_packed: bool = False
    device: str | None = None


class AuditSettings:
    """The options once they are checked, with their files read."""

    def __init__(self, given: AuditOptions) -> None:
        self.donors: list[StrPath] = as_list(given.donors)
        queries: list[int | str] = as_list(given.queries)
        self.budgets = sorted({read_count(n, "queries", least=0) for n in queries or ["128k"]})
        self.uses_base = False  # As a donor. Only `note_source` can tell.
        self._given = given
        self.attacks = _attacks(as_list(given.attacks), bool(self.donors))
        self.trains = not set(TRAINED).isdisjoint(self.attacks)
        self.starts = _starts(as_list(given.train_from), given)
        self.ranks = Ranks(given.device)
        _check_ranges(given, self.budgets[-1], self.ranks.count)
        self.seeds = [*SEEDS, *range(_MAX_SEEDS)][: given.seeds]
        self.preset, self.length = given.preset, given.length or ROW_LENGTH[given.preset]
        self.learning_rate, self.batch_size = given.learning_rate, given.batch_size
        self.max_recovery, self.ignore_packed = given.max_recovery, given.ignore_packed
        tokens = given.train_tokens
        self.train_tokens = None if tokens is None else read_count(tokens, "train_tokens", least=0)
        self.eval_tokens = read_count(given.eval_tokens, "eval_tokens", least=2)

        eval_paths: list[StrPath] = as_list(given.eval)
        self.eval_names = [os.path.basename(path) for path in eval_paths]
        self.eval_samples, self.benchmarks = read_eval(eval_paths, given.eval_items)
        if tasks := [given.tasks] if isinstance(given.tasks, str) else list(given.tasks):
            self.benchmarks += harness_benchmarks(
                tasks, given.eval_items, given.allow_code_execution
            )
        self.has_tasks = bool(tasks)
        self.data: list[StrPath] = as_list(given.data)
        self.samples = read_samples(self.data)  # Empty when there is no data.
        self.measure = given.measure
        if self.measure == "adr" and not self.benchmarks:
            raise SemiOpenError(
                "The measure adr needs a benchmark.", "Give one as --eval FILE or --task NAME."
            )

    @property
    def has_donor(self) -> bool:
        return self.uses_base or bool(self.donors)

    def note_source(self, is_adapter: bool) -> None:
        """An adapter's base is a donor, so what needs one is checked once the source is found."""
        given = self._given
        if given.private_base and not is_adapter:
            raise SemiOpenError("private_base is only for an adapter, and would do nothing.")
        self.uses_base = is_adapter and not given.private_base
        asked: list[str] = as_list(given.attacks)
        starts: list[str] = as_list(given.train_from)
        self.attacks = _attacks(asked, self.has_donor)
        if DONOR in map(str.lower, asked) and not self.has_donor:
            raise SemiOpenError(
                "The donor attack needs a donor.",
                "Add --donor with the base, or an earlier release.",
            )
        if DONOR in starts and not self.has_donor:
            raise SemiOpenError("Starting from a donor needs one.", "Add --donor.")
        if self.measure == "gain" and not self.has_donor:
            raise SemiOpenError(
                "The measure gain needs the model that yours was tuned from.", "Give it as --donor."
            )
        if self.measure == "gain" and not (self.samples or self.eval_samples):
            raise SemiOpenError(
                "The measure gain needs text of the kind that your model was tuned for.",
                "Give it as --data FILE, or as --eval FILE.",
            )


def _check_ranges(given: AuditOptions, most_queries: int, processes: int) -> None:
    rate, limit, batch = given.learning_rate, given.max_recovery, given.batch_size
    rules = {
        "queries may be at most 1B": most_queries <= _MAX_QUERIES,
        f"seeds must be from 1 to {_MAX_SEEDS}": 1 <= given.seeds <= _MAX_SEEDS,
        "preset must be tuned or paper": given.preset in ROW_LENGTH,
        "measure must be ratio, adr or gain": given.measure in MEASURED,
        "eval_items must be at least 1": given.eval_items >= 1,
        "length must be at least 4": given.length is None or given.length >= 4,
        "learning_rate must be in (0, 1]": rate is None or 0 < rate <= 1,
        "max_recovery must be above 0 and below 1, such as 0.5": limit is None or 0 < limit < 1,
        f"batch_size must be a positive multiple of the {processes} processes": (
            batch is None or (batch >= 1 and batch % processes == 0)
        ),
    }
    for rule, holds in rules.items():
        if not holds:
            raise SemiOpenError(f"{rule}.")


def _attacks(asked: list[str], has_donor: bool) -> list[str]:
    asked = [name.lower() for name in asked]
    if unknown := [name for name in asked if name not in ATTACKS]:
        raise SemiOpenError(f"There is no attack {unknown[0]!r}.", f"Use {', '.join(ATTACKS)}.")
    wanted = {*(asked or ATTACKS), DONOR} - (set() if has_donor else {DONOR})
    return [name for name in ATTACKS if name in wanted]


def _starts(asked: list[str], given: AuditOptions) -> list[str]:
    if unknown := [name for name in asked if name not in STARTS]:
        raise SemiOpenError(f"There is no start {unknown[0]!r}.", f"Use {', '.join(STARTS)}.")
    usual = (DONOR, RANDOM) if given.preset == "paper" else STARTS
    return [name for name in STARTS if name in (asked or usual)]
