"""The stem: the embedding and all else below layer 0.

The enclave runs its own copy, so a change to the open one would reach no layer. Every way of
making such a change is refused, since otherwise it would train nothing in silence.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from semiopen.formats.errors import SealedError
from semiopen.formats.package.tensor_files import TensorSource
from semiopen.runtime.architecture.heads import body_prefix
from semiopen.runtime.architecture.skeleton import TORCH_DTYPES, view_as_tensor
from semiopen.runtime.architecture.stack import (
    BoundaryReached,
    Stack,
    find_stack,
    rotary_depends_on_length,
    stop_at_boundary,
)
from semiopen.runtime.compat.torch import inside_fsdp, is_being_traced, is_flattened_by_fsdp
from semiopen.runtime.compat.transformers import KeyMap, attention_implementation
from semiopen.runtime.guards.hooks import Rules, guard_hooks, same_values
from semiopen.runtime.packages.vendor_files import VendorFiles

_MARK = "_semiopen_stem"  # On the module itself: copies and replicas have it, wrappers do not.
_OWN_COPY = "the enclave runs its own copy"


class Stem:
    """Freezes a model's stem, and keeps it so. Holds no module, so it is copied with the model."""

    def __init__(self, vendor_files: VendorFiles) -> None:
        self._vendor_files = vendor_files
        # The model's name for each signed one. A tied matrix may be signed under the head's name.
        self.names: dict[str, str] = {}
        self._changes_reach_only_the_head = self._feeds_layer_0_directly = False

    def freeze(self, model: Any) -> None:
        """Once its weights are in, since loading them undoes any earlier freeze."""
        stack, keys = find_stack(model), KeyMap(model)
        self._prefix = body_prefix(model)
        tensors = model.state_dict(keep_vars=True)
        embedding = model.get_input_embeddings().weight
        for signed_name in self._vendor_files.manifest.stem_tensors:
            name = keys.target(signed_name) or self._by_ending(signed_name, tensors)
            if name is None or not name.startswith(self._prefix):
                name = next(name for name, tensor in tensors.items() if tensor is embedding)
            self.names[signed_name] = name
            tensors[name].requires_grad_(False)
            setattr(model.get_submodule(name.rpartition(".")[0]), _MARK, True)
        self._constants = {} if rotary_depends_on_length(model.config) else _constants(stack.owner)
        for path, module in stack.owner.named_modules():
            if _MARK in vars(module) or (hasattr(module, "rope_type") and "." not in path):
                guard_hooks(module, Rules(self._prefix + path))
        self._feeds_layer_0_directly = _feeds_layer_0_directly(stack)
        stack.owner.register_forward_pre_hook(self._before_forward, with_kwargs=True)
        model.register_load_state_dict_pre_hook(self._before_loading)

    def _by_ending(self, signed_name: str, names: Iterable[str]) -> str | None:
        """For a class that has its own name for the layers' owner."""
        inside = (name for name in names if name.startswith(self._prefix))
        alike = (n for n in inside if f".{signed_name}".endswith(f".{n[len(self._prefix) :]}"))
        return max(alike, key=len, default=None)

    def check(self, owner: nn.Module, *, is_training: bool) -> None:
        for name in self.names.values():
            path, _, attribute = name.removeprefix(self._prefix).rpartition(".")
            module = inside_fsdp(owner.get_submodule(path))
            if _MARK not in vars(module):
                raise SealedError(
                    f"{self._prefix}{path} cannot be adapted or replaced: {_OWN_COPY}.",
                    "Load the model again, and leave that module out of target_modules, "
                    "modules_to_save and trainable_token_indices, without ensure_weight_tying.",
                )
            tensor = getattr(module, attribute)
            # FSDP's views of a flat parameter are plain tensors, and require grad though frozen.
            if is_training and isinstance(tensor, nn.Parameter) and tensor.requires_grad:
                raise SealedError(
                    f"{name} cannot be trained: {_OWN_COPY}.",
                    "Call requires_grad_(False) on it. To train a head that is tied to it, load "
                    "with tie_word_embeddings=False.",
                )
            if is_training and getattr(module, "neftune_noise_alpha", None):
                raise SealedError(
                    f"NEFTune's noise cannot be added to the embedding: {_OWN_COPY}.",
                    "Train without neftune_noise_alpha.",
                )

    def check_entry(self, owner: Any, ids: torch.Tensor, hidden: torch.Tensor) -> None:
        """`hidden` is what reached layer 0, past any wrapper, patched method or global hook."""
        if not self.names:
            raise SealedError(
                "This model's embedding is unguarded.", "Load it with from_pretrained."
            )
        settings = vars(owner.config).items() if owner.training else ()
        drops_out = any(value and re.search("dropout|pdrop", name) for name, value in settings)
        if self._feeds_layer_0_directly and not drops_out:
            expected = _plain_embedding(owner, ids)
            if expected is not None and not same_values(
                expected.to(hidden).view_as(hidden), hidden
            ):
                raise _was_changed("The input of layer 0")

    def allow_for_adapted_head(self, model: Any) -> None:
        """Merging into a tied head writes to the embedding too, but is meant for the logits."""
        head = getattr(model.get_output_embeddings(), "base_layer", None)
        if head is not None and head.weight is model.get_input_embeddings().weight:
            self._changes_reach_only_the_head = True

    def note_adapters_gone(self, model: Any) -> None:
        if self._changes_reach_only_the_head:  # From here on, only if they were merged.
            self._changes_reach_only_the_head = self.differs_from_the_vendors(model)

    def differs_from_the_vendors(self, model: Any) -> bool:
        return any(
            has_other_values(
                model.get_parameter_or_buffer(name), self._vendor_files.stem_tensor(signed)
            )
            for signed, name in self.names.items()
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_forward(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.check(owner, is_training=torch.is_grad_enabled())
        ids = args[0] if args else kwargs.get("input_ids")
        if type(ids) is not torch.Tensor or ids.is_floating_point() or is_being_traced():
            return
        embedding, cache = owner.get_input_embeddings().weight, kwargs.get("cache")
        is_decoding = ids.shape[-1] == 1 and cache is not None and int(cache.get_seq_length()) > 0
        for signed_name, name in self.names.items():
            tensor = _tensor_at(owner, name.removeprefix(self._prefix))
            signed = self._vendor_files.stem_tensor(signed_name)
            if tensor is embedding:
                is_changed = not self._changes_reach_only_the_head and _was_edited(
                    tensor, signed, ids
                )
            else:  # Compared whole, so not at every step of decoding.
                is_changed = not is_decoding and _was_edited(tensor, signed, None)
            if is_changed:
                raise _was_changed(name)
        for name, value in self._constants.items():
            now = _tensor_at(owner, name)
            if now is None or not _differ_by_rounding(torch.as_tensor(now).cpu(), value):
                raise _was_changed(self._prefix + name)

    def _before_loading(self, model: Any, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
        parameters = dict(model.named_parameters(remove_duplicate=False))
        frozen = {id(parameters[name]) for name in self.names.values() if name in parameters}
        for name, parameter in parameters.items():
            given = state.get(prefix + name)
            if id(parameter) not in frozen or given is None or parameter.is_meta:
                continue
            if not _differ_by_rounding(parameter.detach(), given.to(parameter.device)):
                raise SealedError(
                    f"{name} cannot take other values: {_OWN_COPY}.",
                    "Leave it out, and load with strict=False.",
                )


def _was_changed(name: str) -> SealedError:
    return SealedError(
        f"{name} was changed, which cannot reach the sealed layers: {_OWN_COPY}.",
        "Load the model again. To change a head that is tied to the embedding, load with "
        "tie_word_embeddings=False.",
    )


@torch.no_grad()
def _plain_embedding(owner: Any, ids: torch.Tensor) -> torch.Tensor | None:
    module = owner.get_input_embeddings()
    if _MARK not in vars(module) or not is_at_hand(module.weight):
        return None
    embedded: torch.Tensor = type(module).forward(module, ids.to(module.weight.device))
    return embedded


@torch.no_grad()
def _feeds_layer_0_directly(stack: Stack) -> bool:
    """In most families the embedding does. Others add positions to it, or scale it, on the way."""
    ids = torch.arange(3)[None]
    owner: Any = stack.owner
    # Flex attention would compile its mask for this probe.
    if (
        "flex" in attention_implementation(owner.config)
        or (expected := _plain_embedding(owner, ids)) is None
    ):
        return False
    with nn.Module.register_forward_pre_hook(stack.layers[0], stop_at_boundary, with_kwargs=True):
        try:
            owner(input_ids=ids.to(expected.device), use_cache=False, output_attentions=False)
        except BoundaryReached as reached:
            return same_values(expected.to(reached.hidden), reached.hidden)
    return False


def is_at_hand(tensor: torch.Tensor) -> bool:
    """Not if it is sharded, quantised or offloaded."""
    is_plain = type(tensor.data) is torch.Tensor and tensor.is_floating_point()
    is_flattened = is_flattened_by_fsdp(tensor) or not tensor.numel()
    return is_plain and not (tensor.is_meta or is_flattened)


def _tensor_at(owner: nn.Module, name: str) -> Any:
    found: Any = owner
    for step in name.split("."):
        found = getattr(found, step, None)
    return found


def _constants(owner: nn.Module) -> dict[str, torch.Tensor]:
    """Rotary frequencies and scales, which no checkpoint holds."""
    return {
        f"{path}.{name}": torch.as_tensor(value).detach().to("cpu", copy=True)
        for path, module in owner.named_children()
        for name, value in (*module.named_buffers(recurse=False), *vars(module).items())
        if name.endswith(("inv_freq", "attention_scaling", "embed_scale"))
        and isinstance(value, torch.Tensor | float)
        and not getattr(value, "is_meta", False)
    }


def has_other_values(tensor: torch.Tensor, signed: TensorSource) -> bool:
    """False for a tensor that is not at hand to compare."""
    return is_at_hand(tensor) and not _differ_by_rounding(
        tensor.detach().cpu(), view_as_tensor(signed.spec, signed.whole())
    )


def _was_edited(tensor: torch.Tensor, signed: TensorSource, rows: torch.Tensor | None) -> bool:
    """In these `rows`, or in any. Only they are read from the package's file."""
    spec = signed.spec
    if not is_at_hand(tensor):
        return False
    if list(tensor.shape) != spec.shape:
        return True
    if rows is None:
        ours, theirs = tensor.detach().cpu(), view_as_tensor(spec, signed.whole())
    else:
        chosen = [row for row in set(rows.flatten().tolist()) if 0 <= row < spec.shape[0]]
        data = np.empty((len(chosen), spec.nbytes // spec.shape[0]), np.uint8)
        for place, row in zip(data, chosen, strict=True):
            signed.read(place.data, row * len(place))
        ours = tensor.detach()[chosen].cpu()
        theirs = torch.from_numpy(data).view(TORCH_DTYPES[spec.dtype])
    # A moving average, as TRL keeps of a reference model, shifts even frozen values a little.
    drift = max(1e-5, 4 * torch.finfo(ours.dtype).eps)
    return not (
        _differ_by_rounding(ours, theirs) or ours.allclose(theirs.to(ours.dtype), drift, 1e-6)
    )


def _differ_by_rounding(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether they are the same values, though either may have been held in a narrower dtype."""
    return one.shape == other.shape and any(
        wide.to(dtype).to(narrow.dtype).equal(narrow)
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
        for wide, narrow in ((one, other), (other, one))
    )


def untie_head(model: Any) -> None:
    """Give a tied output head a trainable copy of the embedding."""
    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.detach().clone())
    model.config.tie_word_embeddings = False
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
