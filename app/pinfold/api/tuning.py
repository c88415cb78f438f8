"""Settings of the whole process, for one that does nothing but serve."""

import ctypes
import gc
import platform

_M_ARENA_MAX = -8


def tune_process() -> None:
    gc.freeze()  # spares every later collection a walk over the imported modules
    gc.set_threshold(20_000)  # a turn makes thousands of objects, and no cycles
    if platform.libc_ver()[0] == "glibc":
        # Each thread would keep a heap as large as the largest body that it ever saw.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
