"""Settings of the whole process, for one that does nothing but serve.

They save an ordinary turn no CPU. They are for turns beside a large request: the switch interval takes
two fifths off the slowest of those (`benchmarks/speed.py folds`), and the allocator gives its memory back.
"""

import ctypes
import gc
import platform
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def tune_process() -> None:
    gc.freeze()  # spares every later collection a walk over the imported modules
    gc.set_threshold(20_000)  # a turn makes thousands of objects, and no cycles
    # Beside a busy thread, a turn waits this long at each of its dozens of system calls. The default is 5 ms.
    sys.setswitchinterval(0.001)
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        # Each thread would keep a heap as large as the largest body that it ever saw.
        mallopt(_M_ARENA_MAX, 1)
        # A large body's memory goes back to the system when it is freed. Left alone, these two rise to 64 and 32 MB.
        mallopt(_M_TRIM_THRESHOLD, 2**20)
        mallopt(_M_MMAP_THRESHOLD, 2**18)
