"""semiopen.json: what a package is, who signed it and how its depth was chosen."""

import math
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from semiopen.formats.documents import (
    Base64,
    Count,
    Document,
    Label,
    OpenRecord,
    RandomId,
    Sha256,
    since,
)
from semiopen.formats.errors import SemiOpenError
from semiopen.formats.signing import PublicKey

MANIFEST_FILE = "semiopen.json"
SHARD_FILE = "sealed.safetensors"


class DepthScore(OpenRecord):
    """Distillation difficulty (DD, in nats per token) with the bottom `layers` layers random."""

    layers: Count
    dd: float
    dd_by_seed: list[float]
    dd_full: float  # The wholly random model, on the same samples.
    threshold: float
    samples: Count
    sealed_share: float
    verdict: Literal["pass", "fail", "unsettled"]

    @property
    def passing_epsilon(self) -> float:
        """The least epsilon at which this depth's DD reaches the threshold."""
        return max(0.0, 1 - self.dd / self.dd_full)


class Selection(OpenRecord):
    """The depth that SOLID chose, and the scores in `depths` that it chose by.

    `layers` is None when no depth short of the whole model qualifies.
    """

    layers: Count | None
    epsilon: float
    exact: bool
    seeds: list[Count]
    depths: list[DepthScore]
    dd_full: float
    dd_full_by_seed: list[float]
    data: Literal["model-written", "vendor"]
    samples_read: Count
    samples_used: Count
    max_tokens: Count
    parameters: Count

    @property
    def dd(self) -> list[float]:
        """This lists the distillation difficulty of each depth tried, from one layer up."""
        return [depth.dd for depth in self.depths]


class NoDepthError(SemiOpenError):
    """No depth short of the whole model meets SOLID's threshold."""

    def __init__(self, selection: Selection) -> None:
        # Rounded up, so that the figure shown does pass.
        needed = ", ".join(
            f"{depth.layers}: {math.ceil(depth.passing_epsilon * 1000) / 1000:.3f}"
            for depth in selection.depths
        )
        unsettled = any(depth.verdict == "unsettled" for depth in selection.depths)
        super().__init__(
            f"No depth short of the whole model passes at epsilon {selection.epsilon:g}. "
            f"The epsilon at which each would pass: {needed}.",
            f"Raise --epsilon, {'settle close depths with --exact, ' * unsettled}or give --layers.",
        )
        self.args = (selection,)
        self.selection = selection


Measure = Literal["ratio", "adr", "gain"]
MEASURED: dict[Measure, str] = {
    "ratio": "the model's accuracy at predicting text",
    "adr": "the model's benchmark scores above chance",
    "gain": "the model's improvement over its base model",
}
"""What a thief's recovery is a share of, under each measure."""


class DepthRecovery(OpenRecord):
    layers: Count
    recovery: float
    attack: str


class Audit(OpenRecord):
    """What attacks recovered at the sealed depth, as shares of what `measure` names."""

    measure: Measure = Field("ratio", exclude_if=lambda measure: measure == "ratio")
    max_recovery: float
    queries: Count
    recovery: float  # By the strongest attack, with `queries` tokens.
    interval: list[float] | None
    attack: str
    attacks: list[str]
    still_rising: bool
    # The most tokens with which they stayed at or under `max_recovery`, and levelled off.
    query_budget: Count | None
    floor: float | None  # Recovery with the whole model sealed.
    gain_kept: float | None  # Of fine-tuning, against the open model.
    depths: list[DepthRecovery]
    caveats: list[str]


class Source(OpenRecord):
    name: Label
    revision: Label | None


Need = Literal["other-state", "per-layer-settings", "streams", "dequantising"]
"""What a reader must be able to do to run a package's sealed layers."""


class Manifest(Document):
    """What a package says of itself, in its file semiopen.json.

    A `package_id` stays with the weights for ever, and a `seal_id` changes with each new key.
    `selection` is SOLID's result and `audit` is the audit's, if either chose `sealed_layers`.
    """

    FORMAT = "semiopen.package"
    VERSION = 2
    model_config = ConfigDict(extra="ignore")

    name: Label
    version: Label
    package_id: RandomId
    seal_id: RandomId
    root_key: Base64
    shard_header_sha256: Sha256
    source: Source
    model_type: Label
    sealed_layers: Annotated[int, Field(ge=1, le=10_000)]
    total_layers: Count
    sealed_parameters: Count
    total_parameters: Count
    stem_tensors: dict[str, Sha256]  # Open tensors below layer 0, which the shard also holds.
    dropped_tensors: list[str]
    selection: Selection | None
    audit: Audit | None = None
    has_onnx: bool = False
    needs: list[Need] = since(2, [])

    def _version_of_values(self) -> int:
        # Readers of version 1 count on an open layer, and without one would blame the input.
        return 2 if self.sealed_layers == self.total_layers else 1

    @property
    def root(self) -> PublicKey:
        """This is the public key that signed the package."""
        return PublicKey.load(self.root_key, f"The root key in {MANIFEST_FILE}")
