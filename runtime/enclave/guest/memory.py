"""Sharing out the VM's memory. The enclave's limits follow from it, since the host sets none."""

import re
from pathlib import Path

from semiopen.formats.errors import EnclaveError
from semiopen.formats.files import size_in_words
from semiopen.runtime.enclave.serving.limits import Limits

# While the enclave starts: the sealed bytes, the unsealed ones, and the engine's own copy.
_SHARD_COPIES = 3
_ENGINE_BYTES = 512 << 20  # The engine's own heap, at most.
_LEAST_SPARE_BYTES = 96 << 20


def least_bytes(shard_bytes: int) -> int:
    return _SHARD_COPIES * shard_bytes + _ENGINE_BYTES + _LEAST_SPARE_BYTES


def available_in(meminfo: str) -> int | None:
    """The bytes that can be had, from the text of /proc/meminfo."""
    found = re.search(r"^MemAvailable: *(\d+) kB$", meminfo, re.M)
    return int(found[1]) << 10 if found else None


def available_bytes() -> int:
    return available_in(Path("/proc/meminfo").read_text()) or 0


def limits_within(available: int, shard_bytes: int) -> Limits:
    if (lack := least_bytes(shard_bytes) - available) > 0:
        raise EnclaveError(
            f"The VM has {size_in_words(lack)} too little memory for this package.",
            "Launch it with a larger --memory-gib.",
        )
    # The sealed bytes are dropped before any call. `step_bytes` bounds two things separately.
    share = (available - (_SHARD_COPIES - 1) * shard_bytes - _ENGINE_BYTES) // 3
    return Limits(cache_bytes=share, step_bytes=share)
