"""The ONNX engine, made to widen each matrix to fp32 only while it uses it.

An enclave widens its weights once, and keeps them at twice a bf16 shard's size. A check makes few
calls, so it can widen them again for each. The values, and the arithmetic on them, are the same.
"""

from collections.abc import Mapping

import onnx
from onnx.helper import make_node, make_tensor

from semiopen.formats.package.onnx_layout import GRAPH_ENTRY
from semiopen.formats.package.shard import PlainTensor
from semiopen.runtime.enclave.engines.onnx_engine import OnnxEngine


def late_onnx_engine(unsealed: Mapping[str, PlainTensor]) -> OnnxEngine:
    entry = unsealed[GRAPH_ENTRY]
    model = onnx.load_from_string(bytes(entry.data))
    _hold_back_casts(model.graph)
    graph = PlainTensor(entry.spec, memoryview(model.SerializeToString()))
    return OnnxEngine({**unsealed, GRAPH_ENTRY: graph})


def _hold_back_casts(graph: onnx.GraphProto) -> None:
    """Make the first node that reads each matrix depend on the rows that it is to multiply.

    It adds a zero, worked out from those rows, to the index of an expert in a stack, or else to
    the matrix's own shape. onnxruntime can then neither fold that as it loads, nor run it early.
    """
    shapes = {each.name: list(each.dims) for each in graph.initializer}
    rows = {n.input[1]: n.input[0] for n in graph.node if n.op_type in ("Gemm", "MatMul")}
    for node in reversed(graph.node):
        if node.op_type in ("Transpose", "Cast") and node.output[0] in rows:
            rows.setdefault(node.input[0], rows[node.output[0]])
    nodes, made = [], set()
    for node in graph.node:
        name, reads = node.output[0], node.op_type in ("Cast", "Gather")
        if reads and node.input[0] in shapes and rows.get(name) in made:
            nodes += [
                make_node("Size", [rows[name]], [f"{name}.size"]),
                make_node("Sub", [f"{name}.size"] * 2, [f"{name}.zero"]),
            ]
            if node.op_type == "Gather":
                nodes.append(make_node("Add", [node.input[1], f"{name}.zero"], [f"{name}.late"]))
            else:
                stored, dims = node.input[0], shapes[node.input[0]]
                shape = make_tensor(f"{name}.shape", onnx.TensorProto.INT64, [len(dims)], dims)
                graph.initializer.append(shape)
                nodes += [
                    make_node("Add", [shape.name, f"{name}.zero"], [f"{name}.late_shape"]),
                    make_node("Reshape", [stored, f"{name}.late_shape"], [f"{name}.late"]),
                ]
            node.input[-1] = f"{name}.late"
        nodes.append(node)
        made.update(node.output)
    del graph.node[:]
    graph.node.extend(nodes)
