"""Recurrent layers at any length, as a Scan over the stock code for one token.

The stock code for many tokens loops over chunks in Python, so its trace would fit only one length.
Instead a mixer, which is the module that holds a layer's convolution, is traced on one token
between two marked nodes. What lies between them then becomes the Scan's body. The projections into
and out of the mixer stay outside, where they take all tokens at once.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx
import torch
from onnx.helper import make_graph, make_node, make_tensor_value_info
from torch import nn

from semiopen.runtime.architecture.stack import Stack, unsupported
from semiopen.vendor_sdk.compat.transformers import recurrent_states, set_recurrent_states
from semiopen.vendor_sdk.sealing.graph.extra import WITHOUT_ONNX

_ENTER, _LEAVE = "EnterScan", "LeaveScan"


class _NeedsState(Exception):
    pass


class _NoState:
    """Stands for the cache, and stops a mixer before any token can affect another."""

    def get_recurrent_state(self, *_: Any, **__: Any) -> None:
        return None

    def __getattr__(self, name: str) -> Any:
        raise _NeedsState


@contextlib.contextmanager
def scanning(stack: Stack, indexes: Sequence[int], cache: Any) -> Iterator[None]:
    """Within this, the mixers of these layers are traced on one token."""
    with contextlib.ExitStack() as undo:
        for index in indexes:
            mixers = [each for each in stack.layers[index].modules() if _is_mixer(each)]
            if not mixers:
                owner: Any = stack.owner
                reason = f"the recurrence of layer {index} has no convolution by which to find it"
                raise unsupported(owner.config.model_type, reason, WITHOUT_ONNX)
            for mixer in mixers:
                linears = [each for each in mixer.modules() if isinstance(each, nn.Linear)]
                scan = functools.partial(_scan, linears, cache, cache.layers[index])
                undo.enter_context(_calling([mixer], scan))
        yield


def _is_mixer(module: nn.Module) -> bool:
    return any(isinstance(child, nn.Conv1d) for child in module.children())


@contextlib.contextmanager
def _calling(modules: Sequence[nn.Module], handler: Callable[..., Any]) -> Iterator[None]:
    """Send each call of these modules to `handler(their forward, *args, **kwargs)`."""
    for module in modules:
        module.forward = functools.partial(handler, module.forward)
    try:
        yield
    finally:
        for module in modules:
            del module.forward


def _scan(
    linears: list[nn.Linear],
    cache: Any,
    slot: Any,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    def call(swaps: dict[int, Any]) -> Any:
        named = {name: swaps.get(id(value), value) for name, value in kwargs.items()}
        return forward(*(swaps.get(id(value), value) for value in args), **named)

    calls: list[tuple[Callable[..., Any], torch.Tensor, torch.Tensor]] = []
    ready: list[torch.Tensor] = []

    def project(linear: Callable[..., Any], given: torch.Tensor) -> torch.Tensor:
        calls.append((linear, given, ready.pop(0) if ready else linear(given)))
        return calls[-1][2]

    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
    batch, length = tensors[0].shape[:2]
    by_token = [each for each in tensors if each.shape[:2] == (batch, length)]
    with _calling(linears, project):
        with contextlib.suppress(_NeedsState):
            call({id(cache): _NoState()})
        before = recurrent_states(slot)
        count, sequences = len(before), [*by_token, *(output for *_, output in calls)]
        # Each is [length, batch, 1, ...], so that a step gets a sequence of one token.
        steps = [each.float().transpose(0, 1).unsqueeze(2) for each in sequences]
        shapes = [each.shape for each in before.values()] + [each.shape[1:] for each in steps]
        inner = _mark(_ENTER, [*before.values(), *steps], shapes, count)
        set_recurrent_states(slot, dict(zip(before, inner, strict=False)))
        ready += inner[count + len(by_token) :]
        output = call(dict(zip(map(id, by_token), inner[count:], strict=False)))
    finish: Callable[..., Any] = nn.Identity()
    if calls and calls[-1][2] is output:
        finish, output, _ = calls[-1]
    results = [*recurrent_states(slot).values(), output]
    *after, outputs = _mark(_LEAVE, results, [*shapes[:count], (length, *output.shape)], count)
    set_recurrent_states(slot, dict(zip(before, after, strict=True)))
    hidden: torch.Tensor = finish(outputs.squeeze(2).transpose(0, 1))
    return hidden


def _mark(
    name: str, tensors: list[torch.Tensor], shapes: Sequence[Sequence[Any]], states: int
) -> list[torch.Tensor]:
    ranks = [len(shape) for shape in shapes] if name == _ENTER else [t.ndim for t in tensors]
    return list(
        torch.onnx.ops.symbolic_multi_out(
            f"semiopen::{name}",
            tensors,
            {"ranks": ranks, "states": states},  # The ranks are those inside the body.
            dtypes=[torch.float32] * len(shapes),
            shapes=shapes,
            version=1,
        )
    )


def fold_scans(graph: onnx.GraphProto) -> None:
    """Move whatever depends on one step's inputs into the body of a Scan."""
    nodes: list[onnx.NodeProto] = []
    body: list[onnx.NodeProto] = []
    inside: set[str] = set()
    for node in graph.node:
        if node.op_type == _ENTER:
            enter, body = node, []
            inside.update(node.output)
        elif node.op_type == _LEAVE:
            nodes.append(_scan_node(enter, body, node))
        elif inside.intersection(node.input):
            body.append(node)
            inside.update(node.output)
        else:
            nodes.append(node)
    known = [value for value in graph.value_info if value.name not in inside]
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)
    graph.value_info.extend(known)


def _scan_node(
    enter: onnx.NodeProto, body: list[onnx.NodeProto], leave: onnx.NodeProto
) -> onnx.NodeProto:
    def described(names: Sequence[str], mark: onnx.NodeProto) -> list[onnx.ValueInfoProto]:
        ranks = onnx.helper.get_node_attr_value(mark, "ranks")
        return [
            make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None] * rank)
            for name, rank in zip(names, ranks, strict=True)
        ]

    # A state that this mixer leaves alone would otherwise be both an input and an output.
    results = [f"{name}.step" for name in leave.output]
    copies = [make_node("Identity", [a], [b]) for a, b in zip(leave.input, results, strict=True)]
    step = make_graph(
        body + copies, "step", described(enter.output, enter), described(results, leave)
    )
    sequences = len(enter.input) - onnx.helper.get_node_attr_value(enter, "states")
    return make_node("Scan", enter.input, leave.output, body=step, num_scan_inputs=sequences)
