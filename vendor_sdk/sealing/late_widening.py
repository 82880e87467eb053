"""The ONNX engine, made to widen each matrix to fp32 only while it uses it.

An enclave widens its weights once, and keeps them at twice a bf16 shard's size. A check makes few
calls, so it can widen them again for each. The values, and the arithmetic on them, are the same.
"""

from collections.abc import Container, Mapping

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
    """Reshape each matrix to its own shape, worked out from the rows that it is to multiply.

    onnxruntime can then neither fold its cast as it loads, nor run that early.
    """
    shapes = {each.name: list(each.dims) for each in graph.initializer}
    rows = {n.input[1]: n.input[0] for n in graph.node if n.op_type in ("Gemm", "MatMul")}
    rows |= {n.input[0]: rows[n.output[0]] for n in graph.node if _is_turning(n, rows)}
    nodes, made = [], set()
    for node in graph.node:
        wide = node.output[0]
        if node.op_type == "Cast" and node.input[0] in shapes and rows.get(wide) in made:
            stored, dims = node.input[0], shapes[node.input[0]]
            shape = make_tensor(f"{wide}.shape", onnx.TensorProto.INT64, [len(dims)], dims)
            graph.initializer.append(shape)
            node.input[0] = f"{wide}.late"
            nodes += [
                make_node("Size", [rows[wide]], [f"{wide}.size"]),
                make_node("Sub", [f"{wide}.size"] * 2, [f"{wide}.zero"]),
                make_node("Add", [shape.name, f"{wide}.zero"], [f"{wide}.late_shape"]),
                make_node("Reshape", [stored, f"{wide}.late_shape"], [node.input[0]]),
            ]
        nodes.append(node)
        made.update(node.output)
    del graph.node[:]
    graph.node.extend(nodes)


def _is_turning(node: onnx.NodeProto, matrices: Container[str]) -> bool:
    return node.op_type == "Transpose" and node.output[0] in matrices
