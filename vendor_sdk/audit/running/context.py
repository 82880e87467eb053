"""All that an audit's runs share: the victim, its donors, the text and the folder."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from semiopen.formats.errors import DataError, SemiOpenWarning
from semiopen.runtime.hub.options import Hub
from semiopen.vendor_sdk.audit.attacks import token_rows
from semiopen.vendor_sdk.audit.attacks.answers import Answers
from semiopen.vendor_sdk.audit.attacks.donors import Donor, untried_bases
from semiopen.vendor_sdk.audit.attacks.models import Network, Victim
from semiopen.vendor_sdk.audit.attacks.precision import uses_bf16
from semiopen.vendor_sdk.audit.attacks.recipes import FREE, PAPERS_QUERIES
from semiopen.vendor_sdk.audit.benchmarks.benchmark import Marks
from semiopen.vendor_sdk.audit.benchmarks.overlap import without_overlap
from semiopen.vendor_sdk.audit.benchmarks.ratios import compare, mean_corrected_interval
from semiopen.vendor_sdk.audit.results import BenchmarkScore
from semiopen.vendor_sdk.audit.running.workspace import Workspace, key_of
from semiopen.vendor_sdk.audit.scores import HeldOut
from semiopen.vendor_sdk.audit.settings import AuditSettings
from semiopen.vendor_sdk.audit.table.tables import Tables
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.jobs.progress import Progress, silent
from semiopen.vendor_sdk.samples import default_samples
from semiopen.vendor_sdk.sealing.parity import check_streaming
from semiopen.vendor_sdk.sources.checkpoint import Checkpoint
from semiopen.vendor_sdk.sources.finding import find_source
from semiopen.vendor_sdk.sources.location import split_revision
from semiopen.vendor_sdk.streaming.inventory import digest_weights
from semiopen.vendor_sdk.streaming.streamed_model import StreamedModel, base_sha256

_MAX_SAMPLED_TOKENS = 32_768
_TUNING_TOKENS = 16_384


class AuditContext:
    def __init__(
        self,
        victim: Victim,
        donors: list[Donor],
        settings: AuditSettings,
        workspace: Workspace,
        progress: Progress,
    ) -> None:
        self.victim, self.donors, self.settings = victim, donors, settings
        self.workspace, self.progress, self.ranks = workspace, progress, settings.ranks
        self.caveats: list[str] = []
        self.tokenizer = victim.checkpoint.tokenizer()
        config = victim.checkpoint.config
        longest = getattr(config, "max_position_embeddings", None) or settings.length
        self.length = min(settings.length, longest)
        self._encoder = token_rows.Encoder(self.tokenizer, config.vocab_size, self.length)
        self.source_sha256 = digest_weights(victim.checkpoint, victim.inventory).whole
        for caveat in untried_bases(victim.checkpoint, [donor.model_name for donor in donors]):
            self.warn(caveat)
        if victim.checkpoint.base and not settings.uses_base:
            self.warn("The adapter's base was taken to be private, and was not tried as a donor.")
        if settings.preset == "paper" and settings.trains and settings.budgets[-1] < PAPERS_QUERIES:
            self.warn(
                f"The paper's recipe is for {PAPERS_QUERIES:,} query tokens. With "
                f"{settings.budgets[-1]:,} it takes too few steps to learn much, which flatters "
                "the seal. Pass --queries 26M, or leave out --preset."
            )
        self.shipped_depth = None if settings.ignore_packed else self._shipped_depth()

        pieces = token_rows.shuffled_pieces(settings.samples or default_samples())
        rows, scored = token_rows.hold_out(
            self._encoder,
            token_rows.shuffled_pieces(settings.eval_samples) or pieces,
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
        bases = [donor.digest for donor in donors if settings.measure == "gain"]
        self.key = key_of(model, rows, rows.shape, benchmarks, items, bases)
        if bases:
            progress("Scoring the base model", 0, 1)
            self.held_out.measure_gain_over(donor.whole(rows) for donor in donors)
        self.tables = Tables(victim, self._encoder, self._encoded, workspace.folder, progress)

    def warn(self, caveat: str) -> None:
        """Now, on the terminal, and later in the report."""
        if caveat not in self.caveats:
            self.caveats.append(caveat)
            if self.ranks.is_main:
                warnings.warn(caveat, SemiOpenWarning, stacklevel=2)

    @functools.cached_property
    def queries(self) -> torch.Tensor:
        """[rows, length], to train on. A smaller budget takes the first rows, as a table does."""
        self.victim.hold()
        count = self.settings.budgets[-1] // self.length
        if not count:
            return torch.empty(0, self.length, dtype=torch.long)
        encoded = self._encoded(count * self.length)
        natural = self._encoder.rows(encoded)
        if not self.settings.samples and 0 < len(natural) < count:
            sampled = self._sampled(
                natural, min(count - len(natural), _MAX_SAMPLED_TOKENS // self.length)
            )
            natural, encoded = torch.vstack([natural, sampled]), encoded + sampled.tolist()
        if 2 * len(natural) < count:
            self.warn(
                f"The query text ran out after {natural.numel():,} tokens, and the rest were "
                "variations on it. A thief with more text may do better."
            )
        vocabulary = self.victim.checkpoint.config.vocab_size
        return token_rows.fill_budget(self._encoder, natural, encoded, count, vocabulary)

    @functools.cached_property
    def answers(self) -> Answers:
        return Answers(self.victim, self.queries, self.workspace.folder)

    @functools.cached_property
    def tuning_rows(self) -> torch.Tensor:
        return self._encoder.rows(self._encoded(_TUNING_TOKENS))[: _TUNING_TOKENS // self.length]

    def benchmark_scores(
        self, replica: Network, label: str
    ) -> tuple[list[BenchmarkScore], list[float] | None]:
        """With the interval of their mean corrected ratio."""
        scores, pairs = [], []
        for benchmark in self.settings.benchmarks:
            name = f"marks-{key_of(self.key, benchmark.name)}"
            if (victims := self.workspace.read(name, Marks)) is None:
                self.progress(f"Scoring the model on {benchmark.name}", 0, 1)
                victims = benchmark.score(self.victim.model, self.tokenizer)
                self.workspace.write(name, victims)
            self.progress(f"{label}: scoring on {benchmark.name}", 0, 1)
            pairs.append((victims, benchmark.score(replica.model, self.tokenizer)))
            scores.append(compare(benchmark, *pairs[-1]))
            if scores[-1].ratio is None:
                self.warn(
                    f"The model itself is not clearly above chance on {benchmark.name}, so that "
                    "benchmark does not count. More --eval-items may settle it."
                )
        return scores, mean_corrected_interval(pairs)

    def method(self) -> dict[str, str]:
        settings = self.settings
        files = ", ".join(os.path.basename(path) for path in settings.data)
        source = files or "model-written samples" + " and the model's own" * settings.trains
        held_out = "--eval" if settings.eval_samples else "the same text"
        rate = "the paper's" if settings.preset == "paper" else "found by a short search"
        facts = {
            "Query text": f"{source}, in rows of {self.length} tokens"
            + ", varied once it runs out" * settings.trains,
            "Held-out text": f"{self.held_out.tokens:,} tokens of {held_out}; "
            f"{self._left_out:,} samples that overlap scored text were kept from the queries",
            "Files scored": ", ".join(settings.eval_names),
            "Preset": settings.preset,
            "Learning rate": f"{settings.learning_rate:g}" if settings.learning_rate else rate,
            "Donors": ", ".join(donor.name for donor in self.donors) or "none",
            "Seeds": ", ".join(map(str, settings.seeds)),
            "Computed on": f"{self.ranks.count} x {self.ranks.device.type}, in fp32"
            + " but for queries and training, in bf16" * uses_bf16(self.victim)
            + ", with FSDP" * self.ranks.shards,
        }
        if not settings.trains:
            del facts["Preset"], facts["Learning rate"], facts["Seeds"]
        if set(settings.attacks) <= set(FREE):
            del facts["Query text"]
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
        rows = token_rows.victims_samples(self.victim, prompts, count, self.length, self.progress)
        sampled = self.ranks.as_on_main(torch.tensor(rows))
        self.workspace.write_tensors(name, {"rows": sampled})
        return sampled

    def _shipped_depth(self) -> int | None:
        """The least depth at which this home has packed these weights, or nearly these.

        A public base is tried as a donor. What has shipped of a private one counts as known.
        """
        base = None if self.settings.uses_base else base_sha256(self.victim.checkpoint)
        depths = (
            seal.sealed_layers
            for seal in Home().keyring.catalog().seals.values()
            if seal.source_sha256 == self.source_sha256 or seal.is_kin(self.source_sha256, base)
        )
        return min(depths, default=None)


@contextlib.contextmanager
def open_context(
    checkpoint: Checkpoint,
    settings: AuditSettings,
    output: Path,
    hub: Hub,
    progress: Progress,
) -> Iterator[AuditContext]:
    progress = progress if settings.ranks.is_main else silent
    workspace = Workspace(output, settings.ranks)
    with contextlib.ExitStack() as stack:
        stack.enter_context(workspace.claimed())
        opened = []
        for name, revision in map(split_revision, settings.donors):
            at_revision = dataclasses.replace(hub, revision=revision)  # The hub's is the victim's.
            found = stack.enter_context(find_source(name, at_revision))
            opened.append(stack.enter_context(found.open()))
        progress("Loading the model", 0, 1)
        check_streaming(StreamedModel(checkpoint, settings.ranks.device))
        victim = Victim(checkpoint, settings.ranks.device)
        # The harness generates, which would read every layer again for each token.
        if settings.has_tasks or victim.is_small:
            victim.hold()
        donors: list[Donor] = []
        for each in opened:
            donors.append(Donor(each, victim, donors))
        if checkpoint.base and settings.uses_base:
            base = Donor(checkpoint.base, victim, donors)
            donors += [base] * all(donor.digest != base.digest for donor in donors)
        context = AuditContext(victim, donors, settings, workspace, progress)
        try:
            yield context
        finally:
            context.tables.close()
            if "answers" in vars(context):
                context.answers.close()
