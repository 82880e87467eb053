"""SOLID: the fewest bottom layers whose loss, when random, nears a wholly random model's."""

import hashlib
import itertools
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from semiopen.formats.arguments import as_list
from semiopen.formats.errors import DataError, SemiOpenError, SemiOpenWarning, SourceError
from semiopen.formats.files import StrPath
from semiopen.formats.package.manifest import DepthScore, Selection
from semiopen.runtime.architecture.devices import pick_device
from semiopen.vendor_sdk.jobs.progress import Progress
from semiopen.vendor_sdk.jobs.ranks import Ranks
from semiopen.vendor_sdk.samples import default_samples, read_samples
from semiopen.vendor_sdk.sealing.depths import deepest_seal
from semiopen.vendor_sdk.sealing.parity import check_streaming
from semiopen.vendor_sdk.solid.rounds import Round
from semiopen.vendor_sdk.solid.scoring import SEEDS, Scorer, Tick
from semiopen.vendor_sdk.solid.stopping import looks, sign_is_settled
from semiopen.vendor_sdk.sources.checkpoint import Checkpoint
from semiopen.vendor_sdk.streaming.streamed_model import StreamedModel

DEFAULT_EPSILON = 0.05
DEFAULT_MAX_SAMPLES = 512
_MAX_TOKENS = 512
_RELIABLE_PARAMETERS = 10**9


def checked_epsilon(epsilon: float | None) -> float:
    if epsilon is not None and not 0 <= epsilon < 1:
        raise SemiOpenError(f"epsilon must be at least 0 and below 1, not {epsilon}.")
    return DEFAULT_EPSILON if epsilon is None else float(epsilon)


@dataclass(frozen=True)
class SolidSettings:
    """SOLID's inputs, checked and read before any model is fetched."""

    epsilon: float
    samples: list[str]  # The vendor's. With none, the model-written ones are scored.
    device: torch.device
    exact: bool = False
    max_samples: int = DEFAULT_MAX_SAMPLES
    ranks: Ranks | None = None  # The processes that share the samples out. None is this one alone.

    @classmethod
    def read(
        cls,
        epsilon: float | None,
        data: StrPath | Sequence[StrPath],
        exact: bool,
        max_samples: int | None,
        device: str | None,
    ) -> "SolidSettings":
        epsilon = checked_epsilon(epsilon)
        if max_samples is not None and (exact or max_samples < 1):
            raise SemiOpenError("max_samples must be at least 1, and cannot be given with exact.")
        paths: list[StrPath] = as_list(data)
        samples = read_samples(paths)
        return cls(epsilon, samples, pick_device(device), exact, max_samples or DEFAULT_MAX_SAMPLES)


def select_depth(checkpoint: Checkpoint, settings: SolidSettings, progress: Progress) -> Selection:
    model = StreamedModel(checkpoint, settings.device)
    context = getattr(checkpoint.config, "max_position_embeddings", None) or _MAX_TOKENS
    max_tokens = min(_MAX_TOKENS, context)
    texts = settings.samples or default_samples()
    samples, is_all_data = _tokenize(checkpoint, texts, settings, max_tokens)
    task = (samples, is_all_data, settings.epsilon, settings.exact, model.inventory.total_layers)
    if settings.ranks and not settings.ranks.agree_on(repr(task).encode()):
        raise SemiOpenError(
            "The processes were given different data, options or models.",
            "Give each the same command and the same files.",
        )
    progress("Checking that the model runs a layer at a time", 0, 1)
    check_streaming(model)
    if model.inventory.total_parameters < _RELIABLE_PARAMETERS:
        warnings.warn(
            "The model has under 1B parameters, a size at which DD was found to be unreliable.",
            SemiOpenWarning,
            stacklevel=3,
        )
    search = _Search(model, samples, is_all_data, settings, progress)
    depths: list[DepthScore] = []
    # In order, since DD is not monotone in depth.
    deepest = min(deepest_seal(checkpoint.config), model.inventory.total_layers - 1)
    for depth in range(1, deepest + 1):
        depths.append(search.score(depth))
        if depths[-1].verdict == "pass":
            break
    used = max(depth.samples for depth in depths)
    by_seed = search.baseline_by_seed(used)
    return Selection(
        layers=depths[-1].layers if depths[-1].verdict == "pass" else None,
        epsilon=settings.epsilon,
        exact=settings.exact,
        seeds=list(SEEDS),
        depths=depths,
        dd_full=float(by_seed.mean()),
        dd_full_by_seed=by_seed.tolist(),
        data="vendor" if settings.samples else "model-written",
        samples_read=len(texts),
        samples_used=used,
        max_tokens=max_tokens,
        parameters=model.inventory.total_parameters,
    )


def _shuffled(texts: list[str]) -> list[str]:
    """An order that is as good as random, yet is fixed by the texts alone."""
    seen: Counter[str] = Counter()

    def rank(text: str) -> bytes:
        seen[text] += 1  # Sets copies apart: side by side, they would not be independent draws.
        return hashlib.sha256(f"{seen[text]}:{text}".encode()).digest()

    return sorted(texts, key=rank)


def _tokenize(
    checkpoint: Checkpoint, texts: list[str], settings: SolidSettings, max_tokens: int
) -> tuple[list[list[int]], bool]:
    """The samples that may be scored, and whether the cap left none out."""
    tokenizer = checkpoint.tokenizer()
    encoded = (tokenizer(text, verbose=False)["input_ids"] for text in _shuffled(texts))
    usable = (ids for ids in encoded if len(ids) > 1)
    samples = list(itertools.islice(usable, None if settings.exact else settings.max_samples))
    if not samples:
        raise DataError("No sample has two tokens or more, so there is nothing to predict.")
    if max(map(max, samples)) >= checkpoint.config.vocab_size:
        raise SourceError("The tokenizer gives ids beyond the model's vocabulary.")
    if cut := sum(len(ids) > max_tokens for ids in samples):
        warnings.warn(
            f"{cut} of {len(samples)} samples are cut to their first {max_tokens} tokens.",
            SemiOpenWarning,
            stacklevel=4,
        )
    return [ids[:max_tokens] for ids in samples], next(usable, None) is None


class _Search:
    def __init__(
        self,
        model: StreamedModel,
        samples: list[list[int]],
        is_all_data: bool,
        settings: SolidSettings,
        progress: Progress,
    ) -> None:
        self._inventory = model.inventory
        self._scorer = Scorer(model)
        self._is_all_data = is_all_data
        self._settings = settings
        self._progress = progress
        self._tokens = torch.tensor([len(sample) - 1 for sample in samples])
        self._rounds = [
            Round(samples, range(start, end), self._scorer, settings.ranks)
            for start, end in itertools.pairwise([0, *looks(len(samples))])
        ]
        self._baseline = torch.empty(len(SEEDS), 0, dtype=torch.float64)  # [seeds, samples so far]

    def baseline_by_seed(self, count: int) -> torch.Tensor:
        return self._baseline[:, :count].sum(1) / self._tokens[:count].sum()

    def score(self, depth: int) -> DepthScore:
        keep = 1 - self._settings.epsilon
        losses = self._baseline[:, :0]
        for round_ in self._rounds:
            losses = torch.hstack([losses, self._score_round(depth, round_)])
            count = losses.shape[1]
            # DD reaches the threshold exactly when these add up to zero or more.
            margins = losses.mean(0) - keep * self._baseline[:, :count].mean(0)
            if not margins.isfinite().all():
                raise SourceError(f"The loss is not finite with {depth} random layers.")
            settled = self._is_all_data and count == len(self._tokens)
            if not (settled or self._settings.exact):
                settled = sign_is_settled(margins.tolist(), depth)
            if settled:
                break
        by_seed = losses.sum(1) / self._tokens[:count].sum()
        dd, dd_full = float(by_seed.mean()), float(self.baseline_by_seed(count).mean())
        return DepthScore(
            layers=depth,
            dd=dd,
            dd_by_seed=by_seed.tolist(),
            dd_full=dd_full,
            threshold=keep * dd_full,
            samples=count,
            sealed_share=self._inventory.sealed_parameters(depth)
            / self._inventory.total_parameters,
            verdict="unsettled" if not settled else "pass" if dd >= keep * dd_full else "fail",
        )

    def _score_round(self, depth: int, round_: Round) -> torch.Tensor:
        span = f"samples {round_.span.start + 1}-{round_.span.stop}"
        scorer, blocks = self._scorer, round_.blocks
        layers = self._inventory.total_layers * len(blocks)
        if self._baseline.shape[1] == round_.span.start:
            tick = self._ticker(f"Scoring a random model, {span}", layers)
            baseline = round_.joined([scorer.wholly_random(block, tick) for block in blocks])
            self._baseline = torch.hstack([self._baseline, baseline])
        shared = sum(block.prefix[0] for block in blocks if block.prefix)
        tick = self._ticker(f"Scoring depth {depth}, {span}", layers - shared)
        return round_.joined([scorer.random_below(depth, block, tick) for block in blocks])

    def _ticker(self, step: str, layers: int) -> Tick:
        done = itertools.count(1)
        return lambda: self._progress(step, next(done), layers * len(SEEDS))
