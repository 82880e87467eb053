"""Public models from which a thief could fill the sealed layers."""

import contextlib
from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from huggingface_hub import metadata_load

from semiopen.formats.errors import SourceError
from semiopen.vendor_sdk.audit.attacks.models import Victim
from semiopen.vendor_sdk.audit.attacks.recipes import NOTHING, RANDOM, TABLE
from semiopen.vendor_sdk.sources.checkpoint import Checkpoint
from semiopen.vendor_sdk.sources.weight_files import same_bytes
from semiopen.vendor_sdk.streaming.inventory import digest_weights
from semiopen.vendor_sdk.streaming.streamed_model import StreamedModel


class Donor:
    def __init__(self, checkpoint: Checkpoint, victim: Victim, earlier: Sequence["Donor"]) -> None:
        # Runs are told apart by this name, and two releases of one model share theirs.
        self.model_name = self.name = checkpoint.source.name
        if self.name in (RANDOM, NOTHING, TABLE, *(donor.name for donor in earlier)):
            self.name += f" (donor {len(earlier) + 1})"
        self._model = StreamedModel(checkpoint)
        self.digest = digest_weights(checkpoint, self._model.inventory).whole
        self._victim = victim

    def whole(self, ids: torch.Tensor) -> Victim:
        """The donor as a model of its own, which must be able to read `ids`."""
        if ids.max() >= self._model.checkpoint.config.vocab_size:
            raise SourceError(
                f"The held-out text has tokens that the donor {self.name} lacks.",
                "Give text without the tokens that your model added.",
            )
        return Victim(self._model.checkpoint, self._victim.device)

    def check_fits(self, names: Collection[str]) -> None:
        slots = self._model.skeleton.slots
        for name in sorted(names):
            wanted = list(self._victim.parameters[name].shape)
            if name not in slots or list(slots[name].shape) != wanted:
                raise SourceError(
                    f"The donor {self.name} has no {name} of shape {wanted}.",
                    "Give a model of the same architecture: the base, or an earlier release.",
                )

    def tensors(self, names: Collection[str]) -> dict[str, torch.Tensor]:
        self.check_fits(names)
        skeleton, found = self._model.skeleton, dict[str, torch.Tensor]()
        for part in {skeleton.stack.layer_of(name) for name in names}:
            with self._model.loaded(part):
                found |= {
                    name: skeleton.model.get_parameter(name).detach()
                    for name in names
                    if skeleton.stack.layer_of(name) == part
                }
        return found


def base_warning(checkpoint: Checkpoint, depth: int) -> str | None:
    """What the base of an adapter is worth to a thief, with `depth` layers sealed."""
    if checkpoint.base is None:
        return None
    return exact_copy_warning(checkpoint, depth) or (
        f"This model is an adapter on {checkpoint.base.source.name}. Anyone who has that base can "
        "copy the sealed layers from it with no query, and loses only the adapter's change to "
        "them. `semiopen audit` with --measure gain shows how much of your tuning that keeps."
    )


def exact_copy_warning(checkpoint: Checkpoint, depth: int) -> str | None:
    if (base := checkpoint.base) is None:
        return None
    for own in StreamedModel(checkpoint).tensors_of(range(depth)):
        old = base.tensors.get(own.spec.name)
        if not (old and (old is own or same_bytes(old, own))):
            return None
    layers = "the sealed layer" if depth == 1 else f"all {depth} sealed layers"
    return (
        f"The adapter leaves {layers} just as in its base, {base.source.name}. Anyone who has that "
        "base can rebuild your whole model from the package, exactly and with no query. If it is "
        "public, this seal protects nothing: train the bottom layers too, or seal more."
    )


def untried_bases(checkpoint: Checkpoint, donors: Sequence[str]) -> list[str]:
    """A warning for each base model that the card names and that is not among the donors."""
    if checkpoint.base:
        return []  # `base_warning` says more.
    named: object = None
    with contextlib.suppress(Exception):  # A card is free text, and need not have valid metadata.
        named = (metadata_load(checkpoint.side_files / "README.md") or {}).get("base_model")
    bases = [
        base for base in (named if isinstance(named, list) else [named]) if isinstance(base, str)
    ]
    tried = {Path(name).name.lower() for name in donors}
    return [
        f"The model card names {base[:200]} as its base, and that was not tried as a donor. "
        "Copying the sealed layers from a public base can rebuild the model with no query at all."
        for base in bases
        if Path(base).name.lower() not in tried
    ]
