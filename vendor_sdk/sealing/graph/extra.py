"""Exporting the sealed layers as an ONNX graph. Its modules need the `onnx` extra."""

import importlib.util

from semiopen.formats.errors import SemiOpenError

# Up to this size, `pack` has the memory to check a graph just as an enclave will load it.
SMALL_SHARD_BYTES = 256 << 20
WITHOUT_ONNX = "Pack it without --onnx."


def require_onnx() -> None:
    for module in ("onnx", "onnxruntime", "onnxscript"):
        if importlib.util.find_spec(module) is None:
            raise SemiOpenError(
                f"An ONNX graph needs {module}.", "Run `pip install 'semiopen[onnx]'`."
            )
