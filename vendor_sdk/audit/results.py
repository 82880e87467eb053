"""What an audit found, as `audit.json` holds it. docs/audit.md defines each score.

A ratio is the replica's score over the victim's, and None where the victim scored nothing.
"""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from semiopen.formats.documents import Count, Document, OpenRecord
from semiopen.formats.manifest import Source

Interval = Annotated[list[float], Field(min_length=2, max_length=2)]  # 95%.


class BenchmarkScore(OpenRecord):
    name: str
    kind: Literal["text", "choice", "last-word", "harness"]
    group: str | None  # The paper's capability group, where the benchmark is one of its own.
    items: Count
    victim: float
    replica: float
    chance: float
    ratio: float | None
    corrected: float | None  # With chance taken from both scores.
    interval: Interval | None  # Of `ratio`.


class CurvePoint(OpenRecord):
    train_tokens: Count
    query_tokens: Count
    ratio: float | None
    agreement: float
    loss: float  # Nats per token of held-out text.


class RateTrial(OpenRecord):
    learning_rate: float
    loss: float | None  # None if training diverged.


class Outcome(OpenRecord):
    """An attack on a deployment, within a budget of `queries` tokens."""

    deployment: str
    attack: str
    start: str  # "random", "none" when layers are skipped, or a donor's name.
    queries: Count
    query_tokens: Count  # Those really sent.
    train_tokens: Count
    ratio: float | None  # Of next-token accuracy on held-out text.
    interval: Interval | None
    agreement: float  # The share of those tokens at which both models predict the same.
    perplexity: float
    adr: float | None
    adr_corrected: float | None
    delta_adr: float | None = None  # Against the fully sealed model, if that was attacked.
    delta_adr_corrected: float | None = None
    still_rising: bool

    @property
    def label(self) -> str:
        has_donor = self.start not in ("random", "none")
        return f"{self.attack} from {self.start}" if has_donor else self.attack


class Run(Outcome):
    seed: Count
    learning_rate: float | None
    rates_tried: list[RateTrial]
    benchmarks: list[BenchmarkScore]
    groups: dict[str, float]  # The mean ratio in each capability group.
    curve: list[CurvePoint]
    seconds: float


class Summary(Outcome):
    """The mean over seeds. Its interval covers both the held-out sample and the seeds."""

    seeds: list[Count]


class DeploymentResult(OpenRecord):
    name: str
    description: str
    sealed_parameters: Count
    sealed_share: float
    known_layers: list[Count]  # Sealed here, but open in a package of the same weights.
    # The largest budget at which every attack stayed at or under `max_recovery` and levelled off.
    query_budget: Count | None = None


class Victim(OpenRecord):
    source: Source
    parameters: Count
    layers: Count
    accuracy: float
    perplexity: float
    held_out_tokens: Count


class Study(OpenRecord):
    """A table, and which of its columns to plot."""

    name: str
    title: str
    finding: str
    columns: list[str]
    rows: list[list[float | int | str | None]]
    x: str | None = None  # None for no plot.
    y: list[str] = Field(default_factory=list)
    plot: Literal["line", "log-x", "scatter"] = "line"
    statistics: dict[str, float | None] = Field(default_factory=dict)


class AuditReport(Document):
    FORMAT = "semiopen.audit"
    model_config = ConfigDict(extra="ignore")

    semiopen_version: str
    created: Count
    verdict: list[str]  # Plain sentences, the main one first.
    caveats: list[str]  # What was not tried, and what weakens the result.
    victim: Victim
    method: dict[str, str]  # By label, such as "Query text".
    max_recovery: float | None
    deployments: list[DeploymentResult]
    summaries: list[Summary]
    runs: list[Run]
    study: Study | None = None
