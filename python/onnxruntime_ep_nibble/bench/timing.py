"""How a figure is taken from repeated runs."""

import statistics
import time
from collections.abc import Callable

RUNS, WARM_UP_RUNS = 20, 6


def median_of(measure: Callable[[int], float]) -> float:
    """`measure` is given the number of the run."""
    return statistics.median([measure(run) for run in range(RUNS)][WARM_UP_RUNS:])


def wall_microseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1e6
