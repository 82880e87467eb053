"""Proofs on probe inputs that a model computes the same when it is taken apart."""

from collections.abc import Sequence
from typing import Any

import torch

from semiopen.formats.errors import EnclaveError, UnsupportedModelError
from semiopen.formats.package.tensor_files import TensorSource
from semiopen.formats.wire.frames import Dtype, Past, Tokens
from semiopen.runtime.architecture.kept_state import tensors_in
from semiopen.runtime.architecture.layer_output import expects_tuple
from semiopen.runtime.architecture.slots import bottom_slots
from semiopen.runtime.architecture.stack import unsupported
from semiopen.runtime.client.steps import make_step
from semiopen.runtime.compat.transformers import initialize_loaded, layer_kinds
from semiopen.runtime.enclave.engines.torch_engine import TorchEngine
from semiopen.runtime.enclave.serving.session import Resources, Session
from semiopen.runtime.stitching.stitch import Link, Stitch
from semiopen.vendor_sdk.sealing.diagnosis import refuse_if_more_crosses
from semiopen.vendor_sdk.sealing.streamed_engine import StreamedEngine
from semiopen.vendor_sdk.sources.checkpoint import Checkpoint
from semiopen.vendor_sdk.sources.failures import refusing_failures
from semiopen.vendor_sdk.streaming.streamed_model import StreamedModel

_PROBE_LENGTH = 9
_RELATIVE_TOLERANCE = 2e-5  # Of the largest value. Both sides run the same operations.
_CAUSAL_TOLERANCE = 1e-3  # Looser, as experts may group two rows' tokens differently.
_HALVES = (torch.bfloat16, torch.float16)
_DOES_NOT_RUN = "it does not run with padding and a cache"
MAX_EXHAUSTIVE_PARAMETERS = 500_000_000


class InProcessEnclave:
    """The enclave's session without its process: for the vendor, who holds the weights anyway."""

    def __init__(self, engine: TorchEngine) -> None:
        self._session = Session(Resources(engine))

    def step(
        self, tokens: Tokens, dtype: Dtype, width: int, past: Past | None, keep: bool
    ) -> tuple[bytearray, str | None]:
        step, body = make_step(tokens, dtype, past, keep, [])
        with self._session.step(step, bytearray(body)) as (output, state):
            return bytearray(output), state

    def release(self, state: str) -> None:
        """A few probes leave too little behind to matter."""


def check_split(
    checkpoint: Checkpoint, parameters: int, entries: Sequence[TensorSource], depth: int
) -> None:
    """Refuse the model unless the stitched one matches it.

    A large model is run in its own dtype, and only the first open layer of each kind is computed.
    The others pass their input on, and must be given the same arguments on both sides.
    """
    config, is_large = checkpoint.config, parameters > MAX_EXHAUSTIVE_PARAMETERS
    dtype = config.dtype if is_large and config.dtype in _HALVES else torch.float32
    try:
        _check_split(StreamedModel(checkpoint, dtype=dtype), entries, depth, is_large)
    except (UnsupportedModelError, EnclaveError) as refusal:
        try:
            with refusing_failures(config, _DOES_NOT_RUN):
                refuse_if_more_crosses(StreamedModel(checkpoint, dtype=dtype), depth)
        except UnsupportedModelError as cause:
            if cause.__cause__ is None:
                raise cause from refusal
        raise


def _check_split(
    model: StreamedModel, entries: Sequence[TensorSource], depth: int, is_large: bool
) -> None:
    config, stock = model.checkpoint.config, model.skeleton.model
    skipped = _repeated_layers(model, depth) if is_large else set()

    def probe(first_layer: int) -> list[torch.Tensor]:
        arguments: list[Any] = []
        with model.layers_on_demand(first_layer, skipped, arguments.append):
            return [*_probe(stock), *tensors_in(arguments)]

    with model.loaded(None):
        # Mamba's residual stream is fp32 in any model, and leaves the enclave in the model's dtype.
        rounding = model.layers[depth - 1].register_forward_hook(
            lambda _, __, output: output.to(stock.dtype) if torch.is_tensor(output) else output
        )
        with rounding, refusing_failures(config, _DOES_NOT_RUN):
            expected = probe(0)
        with refusing_failures(config, "it does not run with its bottom layers apart"):
            enclave = InProcessEnclave(StreamedEngine(entries, depth))
            link = Link(boundary=enclave, depth=depth, returns_tuples=expects_tuple(config))
            Stitch(stock, link)
            actual = probe(depth)
        _refuse_changes_at_loading(stock)
    _compare(model, expected, actual, f"split above layer {depth}")
    # A token's logits must not depend on the tokens after it, or no cache could be exact.
    one, other = expected[0][:, : _PROBE_LENGTH // 2]
    if _gap(one, other) > _tolerance(one, _CAUSAL_TOLERANCE):
        raise unsupported(config.model_type, "its attention is not causal")


def _refuse_changes_at_loading(model: Any) -> None:
    embedding = model.get_input_embeddings()
    if (row := getattr(embedding, "padding_idx", None)) is not None:
        stored = embedding.weight[row].clone()
        initialize_loaded(model, embedding)
        if not embedding.weight[row].equal(stored):
            raise unsupported(
                model.config.model_type,
                "transformers changes its embedding of the padding token on every load",
                "Load it with transformers, save it again, and pack that.",
            )


def check_streaming(model: StreamedModel) -> None:
    """Refuse a model whose layers pass each other more than the hidden states."""
    ids = _probe_ids(model.skeleton.model)[:1].to(model.skeleton.device)
    config = model.checkpoint.config
    with refusing_failures(config, "it does not run a layer at a time"), torch.no_grad():
        with model.loaded(None), model.layers_on_demand():
            expected = model.skeleton.model(input_ids=ids, use_cache=False).logits[0]
        with model.loaded(None):
            hidden, calls = model.embed(ids)
        for index, call in enumerate(calls):
            with model.loaded(index):
                hidden = model.run_layer(index, hidden, call)
        with model.loaded(None):
            actual = model.logits(hidden[0])
    _compare(model, [expected], [actual], "run a layer at a time")


def _repeated_layers(model: StreamedModel, depth: int) -> set[int]:
    """The open layers that differ from an earlier open one only in their values and index."""
    kinds = layer_kinds(model.checkpoint.config)
    seen, repeated = set(), set()
    for index in range(depth, len(model.layers)):
        layer = model.layers[index]
        settings = [
            (type(module), name, value)
            for module in layer.modules()
            for name, value in vars(module).items()
            if isinstance(value, bool | str | None)
        ]
        shapes = [(name, tensor.shape) for name, tensor in layer.state_dict().items()]
        kind = repr((kinds[index : index + 1], settings, shapes))
        if kind in seen:
            repeated.add(index)
        seen.add(kind)
    return repeated


def _probe_ids(model: Any) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, (2, _PROBE_LENGTH), generator=generator)


def _probe(model: Any) -> list[torch.Tensor]:
    """Logits of two rows that start alike; with left padding; and from a reordered cache."""
    ids = _probe_ids(model)
    ids[1, : _PROBE_LENGTH // 2] = ids[0, : _PROBE_LENGTH // 2]
    plain = model(input_ids=ids, use_cache=False)
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    first = model(input_ids=ids[:, :-1], attention_mask=mask[:, :-1], use_cache=True)
    swapped = torch.tensor([1, 0])
    first.cache.reorder_cache(swapped)
    # A model with no attention takes the bits of its new tokens alone.
    has_keys = any(slot.has_keys for slot in bottom_slots(model.config, len(first.cache.layers)))
    later = mask[swapped] if has_keys else mask[swapped, -1:]
    second = model(
        input_ids=ids[swapped, -1:], attention_mask=later, cache=first.cache, use_cache=True
    )
    return [plain.logits, first.logits[mask[:, :-1].bool()], second.logits]


def _gap(expected: torch.Tensor, actual: torch.Tensor) -> float:
    if expected.shape != actual.shape:
        return float("inf")
    differs = expected != actual
    return float((expected.double() - actual.double())[differs].abs().max()) if differs.any() else 0


def _tolerance(expected: torch.Tensor, relative: float) -> float:
    if not expected.is_floating_point() or not expected.numel():
        return 0
    return max(relative, 2 * torch.finfo(expected.dtype).eps) * float(expected.abs().max())


def _compare(
    model: StreamedModel, expected: list[torch.Tensor], actual: list[torch.Tensor], how: str
) -> None:
    model_type = model.checkpoint.config.model_type
    if not expected[0].isfinite().all():
        raise unsupported(model_type, "its logits are not finite, so its weights may be damaged")
    if len(expected) != len(actual):
        raise unsupported(model_type, f"when {how}, its open layers get other arguments")
    for ours, theirs in zip(expected, actual, strict=True):
        if not (gap := _gap(ours, theirs)) <= _tolerance(ours, _RELATIVE_TOLERANCE):
            raise unsupported(model_type, f"when {how}, its results change by up to {gap:.2g}")
