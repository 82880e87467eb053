"""Sharing out the VM's memory. The enclave's limits follow from it, since the host sets none."""

import re
from pathlib import Path

from semiopen.formats.errors import EnclaveError
from semiopen.formats.files import size_in_words
from semiopen.runtime.enclave.serving.limits import Limits

# While the enclave starts: the sealed bytes, the unsealed ones, and the engine's own copy.
SHARD_COPIES = 3
ENGINE_BYTES = 512 << 20  # The engine's own heap, at most.
_LEAST_SHARE = 32 << 20


def available_bytes() -> int:
    found = re.search(r"^MemAvailable: *(\d+) kB$", Path("/proc/meminfo").read_text(), re.M)
    return int(found[1]) << 10 if found else 0


def limits_within(available: int, shard_bytes: int) -> Limits:
    spare = available - SHARD_COPIES * shard_bytes - ENGINE_BYTES
    if (lack := 3 * _LEAST_SHARE - spare) > 0:
        raise EnclaveError(
            f"The VM has {size_in_words(lack)} too little memory for this package.",
            "Launch it with a larger --memory-gib.",
        )
    # The sealed bytes are dropped before any call. `step_bytes` bounds two things separately.
    share = (spare + shard_bytes) // 3
    return Limits(cache_bytes=share, step_bytes=share)
