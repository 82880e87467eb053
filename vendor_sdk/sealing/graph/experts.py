"""Products with a stack of experts, in which each expert multiplies only its own rows.

The stock code routes the tokens. Its product with the whole stack is traced as one marked node,
which then becomes a Gemm for each expert, on that expert's own entries in the shard. An expert
that no token chose gets no rows, and its weights are not read.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import torch
from onnx.helper import make_node, make_tensor
from torch.overrides import TorchFunctionMode

from semiopen.vendor_sdk.compat.transformers import is_grouped_product

_MARK = "Grouped"

Experts = list[list[str]]
"""For each expert, the entries that make up its matrix [outputs, inputs], from the top down."""


class GroupedProducts(TorchFunctionMode):
    def __init__(self, weights: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        # By a tensor's id: the weight's name, whether this is its transpose, and the tensor, which
        # is held so that no other gets its id.
        self._stacks = {id(w): (name, False, w) for name, w in weights.items() if w.ndim == 3}
        self.most_values = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if len(args) > 1 and id(args[1]) in self._stacks:
            if is_grouped_product(func):
                ends = (kwargs["offs"] if "offs" in kwargs else args[2]).long()
                counts = ends - torch.cat([ends.new_zeros(1), ends[:-1]])
                return self._grouped(args[0], args[1], counts)
            if func is torch.bmm:
                return self._skipping_zeros(*args)
        result = func(*args, **kwargs)
        if func is torch.Tensor.transpose and id(args[0]) in self._stacks:
            name, is_turned, _ = self._stacks[id(args[0])]
            if {axis % 3 for axis in args[1:]} == {1, 2}:
                self._stacks[id(result)] = (name, not is_turned, result)
        return result

    def _grouped(
        self, rows: torch.Tensor, stack: torch.Tensor, counts: torch.Tensor
    ) -> torch.Tensor:
        """`rows` are sorted by expert, and `stack` is [experts, inputs, outputs]."""
        name, is_turned, _ = self._stacks[id(stack)]
        if isinstance(rows.shape[0], int):
            self.most_values = max(self.most_values, rows.shape[0] * max(stack.shape[1:]))
        return torch.onnx.ops.symbolic(
            f"semiopen::{_MARK}",
            [rows, counts],
            {"stack": name, "experts": stack.shape[0], "turned": int(is_turned)},
            dtype=rows.dtype,
            shape=[rows.shape[0], stack.shape[2]],
            version=1,
        )

    def _skipping_zeros(self, rows: torch.Tensor, stack: torch.Tensor) -> torch.Tensor:
        """Some families give every expert every token, as zeros where it was not chosen."""
        experts, tokens, _ = rows.shape
        if isinstance(tokens, int):  # The pass before the trace, which has shapes and no values.
            self.most_values = max(self.most_values, experts * tokens * max(stack.shape[1:]))
            return torch.bmm(rows, stack)
        is_chosen = (rows != 0).any(-1)
        places = is_chosen.flatten().nonzero()[:, 0]
        products = self._grouped(rows.flatten(0, 1)[places], stack, is_chosen.sum(1))
        zeros = rows.new_zeros(experts * tokens, stack.shape[2])
        return zeros.index_put((places,), products).view(experts, tokens, stack.shape[2])


def spread_over_experts(graph: onnx.GraphProto, stacks: Mapping[str, str | Experts]) -> None:
    """`stacks` gives, by the model's name for each, its one entry or those of its experts."""
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        nodes += _products(graph, node, stacks) if node.op_type == _MARK else [node]
    del graph.node[:]
    graph.node.extend(nodes)


def _products(
    graph: onnx.GraphProto, mark: onnx.NodeProto, stacks: Mapping[str, str | Experts]
) -> list[onnx.NodeProto]:
    settings = {each.name: onnx.helper.get_attribute_value(each) for each in mark.attribute}
    stored, output = stacks[settings["stack"].decode()], mark.output[0]
    names = [f"{output}.{expert}" for expert in range(settings["experts"])]
    nodes = [make_node("Split", mark.input, [f"{name}.rows" for name in names], axis=0)]
    for expert, name in enumerate(names):
        matrices: Sequence[str]
        if isinstance(stored, str):  # onnxruntime takes the stack apart once, as it loads.
            index = make_tensor(f"{name}.index", onnx.TensorProto.INT64, [], [expert])
            graph.initializer.append(index)
            matrices = [f"{name}.matrix"]
            nodes.append(make_node("Gather", [stored, index.name], matrices, axis=0))
        else:
            matrices = stored[expert]
        parts = [f"{name}.{n}" for n in range(len(matrices))] if len(matrices) > 1 else [name]
        for matrix, part in zip(matrices, parts, strict=True):
            nodes.append(
                make_node("Gemm", [f"{name}.rows", matrix], [part], transB=settings["turned"])
            )
        if len(parts) > 1:
            nodes.append(make_node("Concat", parts, [name], axis=1))
    return [*nodes, make_node("Concat", names, [output], axis=0)]
