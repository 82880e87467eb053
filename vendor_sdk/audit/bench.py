"""All that an audit's runs share: the victim, its donors, the text and the folder."""

import contextlib
import functools
import importlib.metadata
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from semiopen.formats.errors import DataError, SemiOpenWarning
from semiopen.vendor_sdk.audit import text
from semiopen.vendor_sdk.audit.answers import Answers
from semiopen.vendor_sdk.audit.attacks import FREE
from semiopen.vendor_sdk.audit.benchmarks import Marks, compare, without_overlap
from semiopen.vendor_sdk.audit.donors import Donor, untried_bases
from semiopen.vendor_sdk.audit.network import Network, Victim
from semiopen.vendor_sdk.audit.results import BenchmarkScore
from semiopen.vendor_sdk.audit.scores import HeldOut
from semiopen.vendor_sdk.audit.settings import Settings
from semiopen.vendor_sdk.audit.workspace import Workspace, key_of
from semiopen.vendor_sdk.inventory import digest_weights
from semiopen.vendor_sdk.keys.keyring import Keyring
from semiopen.vendor_sdk.progress import Progress, silent
from semiopen.vendor_sdk.samples import default_samples
from semiopen.vendor_sdk.sources.checkpoint import Checkpoint, find_model

_MAX_SAMPLED_TOKENS = 32_768
_TUNING_TOKENS = 16_384


class Bench:
    def __init__(
        self,
        victim: Victim,
        donors: list[Donor],
        settings: Settings,
        workspace: Workspace,
        progress: Progress,
    ) -> None:
        self.victim, self.donors, self.settings = victim, donors, settings
        self.workspace, self.progress, self.ranks = workspace, progress, settings.ranks
        self.caveats: list[str] = []
        self.tokenizer = victim.checkpoint.tokenizer()
        config = victim.checkpoint.config
        context = getattr(config, "max_position_embeddings", None) or settings.length
        self.length = min(settings.length, context)
        self._encoder = text.Encoder(self.tokenizer, config.vocab_size, self.length)
        self.source_sha256 = digest_weights(victim.checkpoint, victim.inventory).whole
        for caveat in untried_bases(victim.checkpoint, [donor.model_name for donor in donors]):
            self.warn(caveat)
        self.shipped_depth = None if settings.ignore_packed else self._shipped_depth()

        pieces = text.shuffled_pieces(settings.samples or default_samples())
        rows, scored = text.hold_out(
            self._encoder,
            text.shuffled_pieces(settings.eval_samples) or pieces,
            settings.eval_tokens,
            from_queries=not settings.eval_samples,
        )
        items = [benchmark.texts() for benchmark in settings.benchmarks]
        self._pieces = without_overlap(pieces, [*scored, *(t for texts in items for t in texts)])
        self._left_out = len(pieces) - len(self._pieces)
        progress("Scoring the model", 0, 1)
        self.held_out = HeldOut(rows, victim, self.ranks)
        model = (
            self.source_sha256,
            config.to_json_string(),
            importlib.metadata.version("semiopen"),
        )
        benchmarks = [(each.name, each.fingerprint()) for each in settings.benchmarks]
        self.key = key_of(model, rows, rows.shape, benchmarks, items)

    def warn(self, caveat: str) -> None:
        """Now, on the terminal, and later in the report."""
        if caveat not in self.caveats:
            self.caveats.append(caveat)
            if self.ranks.is_main:
                warnings.warn(caveat, SemiOpenWarning, stacklevel=2)

    @functools.cached_property
    def queries(self) -> torch.Tensor:
        """[rows, length], for the largest budget. A smaller one takes the first rows."""
        count = self.settings.budgets[-1] // self.length
        if not count:
            return torch.empty(0, self.length, dtype=torch.long)
        encoded = self._encoded(count * self.length)
        natural = self._encoder.rows(encoded)
        if not self.settings.samples and 0 < len(natural) < count:
            sampled = self._sampled(
                natural, min(count - len(natural), _MAX_SAMPLED_TOKENS // self.length)
            )
            order = torch.randperm(
                len(natural) + len(sampled), generator=torch.Generator().manual_seed(0)
            )
            natural, encoded = torch.vstack([natural, sampled])[order], encoded + sampled.tolist()
        if 2 * len(natural) < count:
            self.warn(
                f"The query text ran out after {natural.numel():,} tokens, and the rest were "
                "variations on it. A thief with more text may do better."
            )
        vocabulary = self.victim.checkpoint.config.vocab_size
        return text.fill_budget(self._encoder, natural, encoded, count, vocabulary)

    @functools.cached_property
    def answers(self) -> Answers:
        return Answers(self.victim, self.queries, self.workspace.folder)

    @functools.cached_property
    def tuning_rows(self) -> torch.Tensor:
        return self._encoder.rows(self._encoded(_TUNING_TOKENS))[: _TUNING_TOKENS // self.length]

    def benchmark_scores(self, replica: Network, label: str) -> list[BenchmarkScore]:
        scores = []
        for benchmark in self.settings.benchmarks:
            name = f"marks-{key_of(self.key, benchmark.name)}"
            if (victims := self.workspace.read(name, Marks)) is None:
                self.progress(f"Scoring the model on {benchmark.name}", 0, 1)
                victims = benchmark.score(self.victim.model, self.tokenizer)
                self.workspace.write(name, victims)
            self.progress(f"{label}: scoring on {benchmark.name}", 0, 1)
            scores.append(
                compare(benchmark, victims, benchmark.score(replica.model, self.tokenizer))
            )
        return scores

    def method(self) -> dict[str, str]:
        settings = self.settings
        files = ", ".join(os.path.basename(path) for path in settings.data)
        source = files or "model-written samples and the model's own"
        held_out = "--eval" if settings.eval_samples else "the same text"
        rate = "the paper's" if settings.preset == "paper" else "found by a short search"
        facts = {
            "Query text": f"{source}, in rows of {self.length} tokens, varied once it runs out",
            "Held-out text": f"{self.held_out.tokens:,} tokens of {held_out}; "
            f"{self._left_out:,} samples that overlap scored text were kept from the queries",
            "Files scored": ", ".join(settings.eval_names),
            "Preset": settings.preset,
            "Learning rate": f"{settings.learning_rate:g}" if settings.learning_rate else rate,
            "Donors": ", ".join(donor.name for donor in self.donors) or "none",
            "Seeds": ", ".join(map(str, settings.seeds)),
            "Computed on": f"{self.ranks.count} x {self.ranks.device.type}, in fp32"
            + ", with FSDP" * self.ranks.shards,
        }
        if set(settings.attacks) <= set(FREE):
            del facts["Query text"], facts["Learning rate"]
        return {label: fact for label, fact in facts.items() if fact}

    def _encoded(self, tokens: int) -> list[list[int]]:
        if not any(encoded := self._encoder.first_tokens(self._pieces, tokens)):
            raise DataError(
                "All the query text is also scored, so none is left to query with.",
                "Give more samples as --data, or other text as --eval.",
            )
        return encoded

    def _sampled(self, prompts: torch.Tensor, count: int) -> torch.Tensor:
        name = f"samples-{key_of(self.key, prompts, count)}"
        if stored := self.workspace.read_tensors(name):
            return stored[0]["rows"]
        rows = text.victims_samples(self.victim, prompts, count, self.length, self.progress)
        sampled = self.ranks.as_on_main(torch.tensor(rows))
        self.workspace.write_tensors(name, {"rows": sampled})
        return sampled

    def _shipped_depth(self) -> int | None:
        """The least depth at which this home has packed these weights."""
        seals = Keyring().catalog().seals.values()
        depths = (seal.sealed_layers for seal in seals if seal.source_sha256 == self.source_sha256)
        return min(depths, default=None)


@contextlib.contextmanager
def open_bench(
    checkpoint: Checkpoint,
    settings: Settings,
    output: Path,
    hub_options: Mapping[str, Any],
    progress: Progress,
) -> Iterator[Bench]:
    progress = progress if settings.ranks.is_main else silent
    workspace = Workspace(output, settings.ranks)
    with contextlib.ExitStack() as stack:
        stack.enter_context(workspace.claimed())
        # The revision is the victim's. A donor's follows its name after an @.
        options = {name: value for name, value in hub_options.items() if name != "revision"}
        opened = []
        for donor in settings.donors:
            name, _, revision = str(donor).partition("@")
            if os.path.exists(donor):
                name, revision = str(donor), ""
            found = stack.enter_context(find_model(name, options | {"revision": revision or None}))
            opened.append(stack.enter_context(found.open()))
        progress("Loading the model", 0, 1)
        victim = Victim(checkpoint, settings.ranks.device)
        donors: list[Donor] = []
        for each in opened:
            donors.append(Donor(each, victim, donors))
        bench = Bench(victim, donors, settings, workspace, progress)
        try:
            yield bench
        finally:
            if "answers" in vars(bench):
                bench.answers.close()
