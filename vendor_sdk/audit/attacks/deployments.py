"""What is sealed, as data: every attack runs on any of these."""

import itertools
import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from semiopen.formats.errors import SemiOpenError
from semiopen.vendor_sdk.audit.attacks.models import Victim
from semiopen.vendor_sdk.sealing.depths import require_depth

FULL = "full"
SOLID = "solid"

Spec = int | str
"""A number of bottom layers to seal, or the name of any other deployment."""

_SAP_OPEN_LAYERS = 6
_SAP_NOISE = 0.5
_SPEC = re.compile(
    r"""solid | darknetz | full | sap-dp(:\d{1,4})? | bottom:\d{1,4}
      | layers:\d{1,4}(-\d{1,4})?(,\d{1,4}(-\d{1,4})?)*
      | matrices:\d{1,4}\.[\w.]+(,\d{1,4}\.[\w.]+)*""",
    re.VERBOSE | re.ASCII,
)


@dataclass(frozen=True)
class Deployment:
    name: str
    description: str
    sealed: frozenset[str]  # Parameters, by name.
    # The modules whose outputs leave the seal. With none, a thief sees only the logits.
    exits: tuple[str, ...]
    layers: tuple[int, ...]  # Those that are sealed whole.
    first_layer: int  # A thief can compute all that lies below it.
    logit_noise: float = 0.0  # The scale of Laplace noise on the logits.
    known_layers: tuple[int, ...] = ()
    known: frozenset[str] = frozenset()
    depth: int | None = None  # None for a deployment that no package could have.

    @property
    def unknown(self) -> list[str]:
        return sorted(self.sealed - self.known)

    @property
    def unknown_layers(self) -> list[int]:
        return [index for index in self.layers if index not in self.known_layers]


def read_spec(spec: str) -> Spec:
    if not _SPEC.fullmatch(spec):
        raise SemiOpenError(
            f"There is no deployment {spec!r}.",
            "Use solid, darknetz, sap-dp, full, bottom:N, layers:3-5,9 or "
            "matrices:0.self_attn.q_proj.",
        )
    return int(spec.removeprefix("bottom:")) if spec.startswith("bottom:") else spec


def _bottom(victim: Victim, depth: int, shipped_depth: int | None) -> Deployment:
    """semiopen's own. Layers from `shipped_depth` up are open in another package."""
    if not 1 <= depth <= victim.depth:
        raise SemiOpenError(
            f"The model has {victim.depth} layers, so layers must be from 1 to {victim.depth}."
        )
    what = "The bottom layer" if depth == 1 else f"The bottom {depth} layers"
    known = range(depth if shipped_depth is None else shipped_depth, depth)
    return replace(
        _of_layers(victim, f"bottom:{depth}", what, range(depth)),
        exits=(victim.layer_path(min(depth, known.start) - 1),),  # That package's is the nearer.
        known_layers=tuple(known),
        known=frozenset(victim.names_in(known)),
        depth=depth,
    )


def from_spec(victim: Victim, spec: Spec, shipped_depth: int | None = None) -> Deployment:
    """Any but `solid`, whose depth must be found first."""
    if isinstance(spec, int):
        return _bottom(victim, spec, shipped_depth)
    kind, _, argument = spec.partition(":")
    if kind == "darknetz":
        return _of_layers(victim, spec, "DarkneTZ: the last layer", [victim.depth - 1])
    if kind == "layers":
        spans = [[int(end) for end in span.split("-")] for span in argument.split(",")]
        indexes = {index for ends in spans for index in range(min(ends), max(ends) + 1)}
        place = _of_spans(victim, argument, sorted(indexes))
        if max(indexes) >= len(indexes):
            return place
        bottom = _bottom(victim, len(indexes), shipped_depth)
        return replace(bottom, name=place.name, description=place.description)
    if kind == "matrices":
        return _of_matrices(victim, spec, argument.split(","))
    if kind == FULL:
        return Deployment(spec, "Everything", frozenset(victim.parameters), (), (), 0)
    return _sap_dp(victim, spec, int(argument or _SAP_OPEN_LAYERS))


def window(victim: Victim, first: int, size: int) -> Deployment:
    return _of_spans(victim, f"{first}-{first + size - 1}", range(first, first + size))


def fitted_sap_dp(victim: Victim) -> Deployment:
    """With as many layers open as SAP-DP leaves, or as a smaller model allows."""
    count = min(_SAP_OPEN_LAYERS, victim.depth - 1)
    return _sap_dp(victim, "sap-dp" if count == _SAP_OPEN_LAYERS else f"sap-dp:{count}", count)


def _of_spans(victim: Victim, spans: str, indexes: Collection[int]) -> Deployment:
    return _of_layers(victim, f"layers:{spans}", f"Layers {spans}, counted from 0", indexes)


def _of_layers(victim: Victim, name: str, what: str, indexes: Collection[int]) -> Deployment:
    if max(indexes) >= victim.depth:
        raise SemiOpenError(f"{name} does not fit a model with layers 0 to {victim.depth - 1}.")
    # Every attack runs some layers without the others, which shared keys and values rule out.
    require_depth(victim.checkpoint.config, max(indexes) + 1)
    exits = tuple(victim.layer_path(index) for index in indexes if index + 1 not in indexes)
    sealed = frozenset(victim.names_in(indexes))
    return Deployment(name, what, sealed, exits, tuple(indexes), min(indexes))


def _of_matrices(victim: Victim, spec: str, names: list[str]) -> Deployment:
    paths = [f"{victim.stack.path}.{name.removesuffix('.weight')}" for name in dict.fromkeys(names)]
    for path in paths:
        if f"{path}.weight" not in victim.parameters:
            prefix = f"{victim.stack.path}."
            examples = (n for n in sorted(victim.names_in([0])) if victim.parameters[n].ndim == 2)
            listed = ", ".join(name.removeprefix(prefix) for name in itertools.islice(examples, 8))
            raise SemiOpenError(f"The model has no matrix {path}.", f"Layer 0 has {listed}.")
    sealed = frozenset(name for name in victim.parameters if name.rpartition(".")[0] in paths)
    first = min(victim.stack.layer_of(path) or 0 for path in paths)
    return Deployment(spec, "Single matrices", sealed, tuple(paths), (), first)


def _sap_dp(victim: Victim, spec: str, open_layers: int) -> Deployment:
    if open_layers >= victim.depth:
        raise SemiOpenError(
            f"SAP-DP leaves {open_layers} layers open, and the model has only {victim.depth}.",
            "Write sap-dp:N to leave N open.",
        )
    # A head that is tied to the open embedding cannot be hidden.
    sealed = victim.parameters.keys() - victim.stem - victim.names_in(range(open_layers))
    what = f"SAP-DP: all above the bottom {open_layers} layers, with noise on the logits"
    layers = tuple(range(open_layers, victim.depth))
    return Deployment(spec, what, frozenset(sealed), (), layers, open_layers, _SAP_NOISE)
