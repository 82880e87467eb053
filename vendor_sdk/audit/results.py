"""What an audit found, as `audit.json` holds it. docs/vendor/audit.md defines each score.

A ratio is the replica's score over the victim's, and None where the victim scored nothing.
"""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, model_validator

from semiopen.formats.documents import Count, Document, OpenRecord
from semiopen.formats.package.manifest import Measure, Source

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
    start: str  # "random", "table", a donor's name, or "none" if nothing is trained or copied.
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
    gain: float | None = None  # The share of the victim's fall in loss from its base.
    recovery: float | None  # By the report's measure.
    recovery_interval: Interval | None
    still_rising: bool

    @model_validator(mode="before")
    @classmethod
    def _by_the_ratio(cls, fields: Any) -> Any:
        """The ratio is the default measure, and was the only one in release 0.1."""
        if not isinstance(fields, dict):
            return fields
        return {
            "recovery": fields.get("ratio"),
            "recovery_interval": fields.get("interval"),
        } | fields

    @property
    def label(self) -> str:
        is_plain = self.start in ("random", "none")
        return self.attack if is_plain else f"{self.attack} from {self.start}"


class Run(Outcome):
    seed: Count
    adr_interval: Interval | None = None  # Of recovery by the measure `adr`.
    gain_interval: Interval | None = None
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


class VictimSummary(OpenRecord):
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


class DepthTradeOff(OpenRecord):
    layers: Count
    recovery: float | None
    attack: str  # The strongest that was run at this depth.
    query_tokens: Count
    tuning_kept: float | None  # Of a customer's gain from fine-tuning. Few depths are measured.
    enclave_share: float  # Of the model's multiplications.


class Recommendation(OpenRecord):
    passes: bool  # Whether the attacks stayed at or under the limit with `judged` layers sealed.
    judged: Count
    layers: Count | None  # The fewest tried at which they did, as they did at all deeper ones.
    is_deepest: bool  # Whether the deepest seal that could help was tried.
    depths: list[DepthTradeOff]


class AuditReport(Document):
    """This holds all that an audit or a study found, as `audit.json` does.

    Attributes:
        semiopen_version: This release of semiopen ran the audit.
        created: The report was written at this time, in seconds since 1970.
        verdict: These plain sentences give the result, the main one first.
        caveats: These say what was not tried, and what weakens the result.
        victim: This describes the model that was attacked, with its own accuracy.
        method: This says how the audit was run, under labels such as "Query text".
        measure: This says what each run's `recovery` is a share of: `ratio`, `adr` or `gain`.
        max_recovery: The attacks were judged against this limit, if one was given.
        deployments: These are the ways of sealing that were attacked.
        summaries: Each of these gives one attack on one deployment, as the mean over its seeds.
        runs: Each of these gives one seed's run, with its training curve. Its `ratio` is the
            replica's next-token accuracy over the model's own.
        study: This holds the table and the finding of a study, or of `pack`'s search for a depth.
        recommendation: With `max_recovery`, this holds the pass or fail as `passes`, the depth to
            seal as `layers`, which is None if none will do, and the trade-off as `depths`.
    """

    FORMAT = "semiopen.audit"
    model_config = ConfigDict(extra="ignore")

    semiopen_version: str
    created: Count
    verdict: list[str]
    caveats: list[str]
    victim: VictimSummary
    method: dict[str, str]
    measure: Measure = "ratio"
    max_recovery: float | None
    deployments: list[DeploymentResult]
    summaries: list[Summary]
    runs: list[Run]
    study: Study | None = None
    recommendation: Recommendation | None = None
