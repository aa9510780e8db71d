"""What all the CPU's cores reach together, through NumPy."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ..harness.reference import Array
from .figures import Row
from .timing import median_of, wall_microseconds
from .workloads import COLD_BYTES

SIDE = 768


def _together(work: Callable[[Array], object], shares: Sequence[Array]) -> float:
    with ThreadPoolExecutor(len(shares)) as pool:
        return median_of(lambda _: wall_microseconds(lambda: list(pool.map(work, shares))))


def rates() -> Row:
    """NumPy has no fast int8 product, so the floor of W4A8 is that of its memory traffic alone."""
    cores = len(os.sched_getaffinity(0))
    reading = _together(np.max, np.array_split(np.ones(COLD_BYTES, np.uint8), cores))
    multiplying = _together(lambda square: square @ square, list(np.ones((cores, SIDE, SIDE), np.float32)))
    return {"memory_tb_s": COLD_BYTES / reading / 1e6, "float_tflops": cores * 2 * SIDE**3 / multiplying / 1e6}
