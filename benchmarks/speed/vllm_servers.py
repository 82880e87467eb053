"""`vllm serve` for the rows that use it, from the environment that `make vllm` builds."""

import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks.speed.harness import ROOT, Bench

sys.path.append(str(ROOT / "tests"))


def starting(bench: Bench, model: Path, settings: dict[str, Any], **options: Any) -> Any:
    """With runner V1: Triton's interpreter makes V2 so slow here that it would hide our cost."""
    from support.under_vllm.releases import QUICK
    from support.under_vllm.server import VllmServer

    log = bench.folder / f"vllm-{len(list(bench.folder.glob('vllm-*')))}.log"
    usual = {"dtype": "float32", "served_model_name": "model", "max_model_len": 2048}
    usual |= {"kv_cache_memory_bytes": 1 << 30, "gpu_memory_utilization": 0.1}
    return closing(VllmServer(QUICK, model, log, settings, usual | options))
