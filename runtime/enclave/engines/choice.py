"""Choosing the engine for a shard, and importing no other."""

import gc
import importlib.util
import os
from collections.abc import Mapping

from semiopen.formats.environment import setting
from semiopen.formats.errors import EnclaveError
from semiopen.formats.package.onnx_layout import GRAPH_ENTRY
from semiopen.formats.package.shard import PlainTensor
from semiopen.runtime.enclave.engines.interface import Engine


def open_engine(unsealed: Mapping[str, PlainTensor], depth: int) -> Engine:
    """ONNX where the shard has a graph and onnxruntime is here, unless SEMIOPEN_ENGINE says."""
    has_graph, has_onnx = GRAPH_ENTRY in unsealed, _is_installed("onnxruntime")
    prefers_onnx = has_graph and (has_onnx or not _is_installed("torch"))
    name = setting("SEMIOPEN_ENGINE") or ("onnx" if prefers_onnx else "torch")
    if name not in ("onnx", "torch"):
        raise EnclaveError(f"SEMIOPEN_ENGINE must be onnx or torch, not {name!r}.")
    if not has_graph and (name == "onnx" or not _is_installed("torch")):
        raise EnclaveError(
            "This enclave runs ONNX, and the package has no graph.",
            "Ask the vendor for one that was packed with --onnx.",
        )
    if not _is_installed(needed := "onnxruntime" if name == "onnx" else "torch"):
        raise EnclaveError(f"The {name} engine needs {needed}.", f"Run `pip install {needed}`.")
    if name == "onnx":
        from semiopen.runtime.enclave.engines.onnx_engine import OnnxEngine

        return OnnxEngine(unsealed)
    # No code or kernel may come from a hub. Idle threads must not spin, since the enclave and its
    # client often take turns on the same cores. Both are read when torch is imported.
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # Its advice is for those with a GPU.
    gc.disable()  # A quarter of the time to import them would go to collections that free nothing.
    try:
        from semiopen.runtime.enclave.engines.torch_engine import TorchEngine

        return TorchEngine(unsealed, depth, sets_threads=True)
    finally:
        gc.enable()


def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None
