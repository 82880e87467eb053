"""The memory that `pack --onnx` takes when the shard is most of the model, and its enclave's.

python benchmarks/onnx_at_scale.py SCRATCH_FOLDER [--layers N]

Every layer is sealed. They are random, in bf16 and of Llama-2-7B's shape, and each needs 0.8 GB of
disk, which is freed again.
"""

import argparse
import os
import tempfile
from pathlib import Path

from pack_at_scale import apart, measure, pack, report
from random_llama import write_safetensors

# The enclave's peak can be read only while it runs, so this asks from within its client.
GENERATE = """
import os, sys, torch, semiopen
from speed.harness import peak_bytes
model = semiopen.SemiOpenModel.from_pretrained(sys.argv[1])
model.generate(torch.tensor([[1, 50, 60]]), max_new_tokens=2)
own = int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) << 10
print(peak_bytes(os.getpid()) - own)
"""
PLAN = """
import sys, semiopen
print(semiopen.plan_pack(sys.argv[1], layers=int(sys.argv[2]), onnx=True).pack_memory_bytes)
"""


def run(folder: Path, layers: int) -> None:
    source, package = folder / "source", folder / "package"
    apart(write_safetensors, source, layers)
    planned = int(measure("-c", PLAN, source, layers)[2]) / 2**30
    seconds, peak, _ = pack(source, "--layers", layers, "--onnx")
    shard = (package / "sealed.safetensors").stat().st_size / 2**30
    report(f"Packed a shard of {shard:.2f} GiB, and checked it against torch, in {seconds:.0f} s.")
    report(f"Peak {peak:.2f} GiB; planned {planned:.2f}; the target is {2 * shard + 2:.2f}.")
    os.environ.update(SEMIOPEN_ENGINE="onnx", PYTHONPATH=str(Path(__file__).parent))
    enclave = int(measure("-c", GENERATE, package)[2]) / 2**30
    report(f"Generated two tokens. The enclave peaked at {enclave:.2f} GiB.")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("scratch")
    parser.add_argument("--layers", type=int, default=6)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        os.environ["SEMIOPEN_HOME"] = f"{folder}/home"
        run(Path(folder), arguments.layers)


if __name__ == "__main__":
    main()
