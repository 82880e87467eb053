"""Keeping a process's memory out of core dumps and debuggers."""

import ctypes
import os
import resource
import sys

_PR_SET_DUMPABLE = 4


def forbid_memory_dumps() -> None:
    """Stops this user's other processes, and no more: root can still read the memory."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux" and ctypes.CDLL(None, use_errno=True).prctl(
        _PR_SET_DUMPABLE, *[ctypes.c_ulong(0)] * 4
    ):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
