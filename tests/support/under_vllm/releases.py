"""The releases of vLLM in that environment. tools/build_vllm.py says how they are put together."""

import os

from support.paths import ROOT, TESTS

HOME = ROOT / "build/vllm"
PYTHON = HOME / "bin/python"

QUICK = "0.32-V1"  # The only one that does without Triton's interpreter.
NEWEST = "0.36"
_FOLDERS = {
    QUICK: [],
    "0.32-V2": ["interpreted"],
    "0.35": ["0.35.0", "interpreted"],
    NEWEST: ["0.36.0", "interpreted"],
}

# Set this to keep the asynchronous scheduling that a GPU has by default, and a CPU turns off.
AS_ON_A_GPU = "TEST_ASYNC_SCHEDULING"

# Without the first five, vLLM reports its usage and aims a socket at a public address.
SETTINGS = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TOKENIZERS_PARALLELISM": "false",
    "VLLM_CACHE_ROOT": str(HOME / "cache"),
    "TRITON_INTERPRET": "1",
}


def environment(release, **more):
    assert PYTHON.exists(), "run `make vllm` first"
    path = os.pathsep.join(map(str, [*(HOME / name for name in _FOLDERS[release]), TESTS]))
    own = {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}
    return {**os.environ, **SETTINGS, **own, **{name: str(value) for name, value in more.items()}}


def usual_options(release):
    options = {
        "dtype": "float32",
        "enforce_eager": True,
        "kv_cache_memory_bytes": 64 << 20,
        "block_size": 32,
        "max_model_len": 256,
        "max_num_seqs": 8,
        "gpu_memory_utilization": 0.1,
    }
    # The interpreter is slow over that warm-up, so only a few tests have it.
    return options | ({} if release == QUICK else {"kernel_config": {"enable_jit_warmup": False}})
