"""How a figure is taken from repeated runs."""

import os
import statistics
import time
from collections.abc import Callable

RUNS, WARM_UP_RUNS = 20, 6


def median_of(measure: Callable[[int], float]) -> float:
    """`measure` is given the number of the run."""
    return statistics.median([measure(run) for run in range(RUNS)][WARM_UP_RUNS:])


def wall_microseconds(work: Callable[[], object]) -> float:
    """With `NIBBLE_BENCH_CPU_TIME=1`, without the time that the one core gives to other processes."""
    clock = time.perf_counter
    if os.environ.get("NIBBLE_BENCH_CPU_TIME") == "1":
        if len(os.sched_getaffinity(0)) > 1:
            raise ValueError("NIBBLE_BENCH_CPU_TIME needs a single core: use `taskset -c 0`")
        clock = time.process_time
    start = clock()
    work()
    return (clock() - start) * 1e6
