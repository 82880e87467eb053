"""The TCG's event log, in which a TPM's firmware and TDX's both record what they measure."""

import struct
from typing import NamedTuple

LOG_MARK = b"Spec ID Event03\0"  # The content of a log's first event, 32 bytes in.
_DIGEST_BYTES = {4: 20, 11: 32, 12: 48, 13: 64}
_SHA384 = 12


class Event(NamedTuple):
    register: int
    sha384: bytes
    description: bytes


def read_events(data, start=0):
    at = start + 32 + struct.unpack_from("<I", data, start + 28)[0]
    while True:
        register, _, count = struct.unpack_from("<3I", data, at)
        if not 1 <= count <= len(_DIGEST_BYTES):
            return
        at, digests = at + 12, {}
        for _ in range(count):
            (algorithm,) = struct.unpack_from("<H", data, at)
            end = at + 2 + _DIGEST_BYTES[algorithm]
            digests[algorithm], at = data[at + 2 : end], end
        end = at + 4 + struct.unpack_from("<I", data, at)[0]
        yield Event(register, digests[_SHA384], data[at + 4 : end])
        at = end
