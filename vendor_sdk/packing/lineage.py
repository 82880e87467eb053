"""What a new package would give away of earlier ones, and they of it."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from semiopen.formats.errors import SemiOpenError, SemiOpenWarning
from semiopen.vendor_sdk.keys.records import SealRecord


@dataclass(frozen=True)
class Floor:
    """The depth of the deepest earlier package of a name, or that an adapter makes kin."""

    layers: int = 1
    package: str = ""
    kin_layers: int = 1  # What the floor would be under any other name.

    @classmethod
    def of(cls, name: str, seals: Iterable[SealRecord], kin: Sequence[SealRecord] = ()) -> "Floor":
        namesakes = [seal for seal in seals if _is_named(seal, name)]
        deepest = max([*namesakes, *kin], key=lambda seal: seal.sealed_layers, default=None)
        if deepest is None:
            return cls()
        kin_layers = max((seal.sealed_layers for seal in kin), default=1)
        return cls(deepest.sealed_layers, _label(deepest), kin_layers)

    def require(self, layers: int) -> None:
        if 1 <= layers < self.layers:
            of_names = "Give an unrelated model another --name."
            if layers < self.kin_layers:
                of_names = "An adapter shares its base's weights, whatever their names."
            raise SemiOpenError(
                f"{self.package} seals {self.layers} layers, so sealing only {layers} would ship "
                f"{layer_words(range(layers, self.layers))} open.",
                f"Seal as many, or pass --allow-fewer-layers. {of_names}",
            )

    def lift(self, layers: int) -> int:
        if layers < self.layers:
            _warn(
                f"SOLID chose depth {layers}, but {self.package} seals {self.layers} layers, so "
                "this package does too. --allow-fewer-layers keeps SOLID's choice."
            )
        return max(layers, self.layers)


def warn_of_exposure(new: SealRecord, seals: Iterable[SealRecord]) -> None:
    """Layers are matched by their bytes under any name, and by position among versions and kin."""
    depth = new.sealed_layers
    for old in {seal.package_id: seal for seal in seals}.values():
        was_sealed = set(old.layer_sha256[: old.sealed_layers])
        was_open = set(old.layer_sha256[old.sealed_layers :])
        same = [i for i, digest in enumerate(new.layer_sha256[:depth]) if digest in was_open]
        if same:
            _warn(
                f"This package seals {layer_words(same)}, whose very weights have already shipped "
                f"open in {_label(old)}, unless that package never left you."
            )
        earlier = [i for i in range(old.sealed_layers, depth) if i not in same]
        if earlier and (_is_named(old, new.name) or old.is_kin(new.source_sha256, new.base_sha256)):
            _warn(
                f"This package seals {layer_words(earlier)}, of which an earlier version has "
                f"already shipped open in {_label(old)}. `semiopen audit --donor` with that "
                "version's source measures how much this helps a thief."
            )
        opened = [i for i, d in enumerate(new.layer_sha256) if i >= depth and d in was_sealed]
        if opened:
            _warn(
                f"This package leaves open {layer_words(opened)}, whose very weights {_label(old)} "
                "seals. Shipping it gives them away."
            )


def layer_words(layers: Sequence[int]) -> str:
    if len(layers) == 1:
        return f"layer {layers[0]}"
    if layers[-1] - layers[0] == len(layers) - 1:
        return f"layers {layers[0]} to {layers[-1]}"
    return f"layers {', '.join(map(str, layers))}"


def _is_named(seal: SealRecord, name: str) -> bool:
    return seal.name.casefold() == name.casefold()


def _label(seal: SealRecord) -> str:
    return f"{seal.name} {seal.version}"


def _warn(message: str) -> None:
    warnings.warn(message, SemiOpenWarning, stacklevel=4)
