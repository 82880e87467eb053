"""gguf's reader, made safe for a stranger's file by way of its private methods."""

import struct
from typing import Any

import numpy as np
from gguf import GGUFReader, GGUFValueType

_MAX_STRINGS = 1 << 22  # In one array. The largest vocabularies have a tenth as many.
_MAX_READS = 1 << 20


class TensorReader(GGUFReader):
    """It steps over the metadata's arrays, for each item of which the stock reader makes objects.

    That takes many seconds for a vocabulary, and never ends if a length goes past the file's end.
    """

    _reads = 0

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._reads += 1
        values = super()._get(offset, dtype, count, override_order)
        if len(values) != count or self._reads > _MAX_READS:
            raise ValueError("a length is out of bounds")
        return values

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = struct.unpack_from("<IQ", self.data.data, orig_offs)
        size = 12
        if kind != GGUFValueType.STRING:
            size += count * np.dtype(self.gguf_scalar_to_np[GGUFValueType(kind)]).itemsize
        elif count > _MAX_STRINGS:
            raise ValueError("an array is too long")
        else:
            data = self.data.data
            for _ in range(count):
                size += 8 + struct.unpack_from("<Q", data, orig_offs + size)[0]
        return size, [], [], [GGUFValueType.ARRAY]
