"""Runs an export's long work on all cores, in processes: NumPy's short calls would queue for the interpreter."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any, NamedTuple

from tqdm import tqdm

from .errors import ModelError

VALUES_PER_JOB = 1 << 21
_VALUES_PER_PROCESS = 1 << 25  # Fewer would not pay for its start.
_MAX_PROCESSES = 48  # Each takes about 50 MB.
_JOBS_PER_MESSAGE = 8


class Job(NamedTuple):
    values: int  # How many it computes.
    run: Callable[[], Any]


_inherited: Sequence[Job] = ()  # Set only in a worker.


def run_all(jobs: Sequence[Job], title: str = "Exporting") -> list[Any]:
    total, results = sum(job.values for job in jobs), []
    processes = min(len(os.sched_getaffinity(0)), total // _VALUES_PER_PROCESS, _MAX_PROCESSES)
    with (
        _results(jobs, processes) as coming,
        tqdm(desc=title, total=total, unit=" weights", unit_scale=True, disable=None, leave=False) as progress,
    ):
        for job, result in zip(jobs, coming, strict=True):
            results.append(result)
            progress.update(job.values)
    return results


@contextmanager
def _results(jobs: Sequence[Job], processes: int) -> Iterator[Iterator[Any]]:
    if processes < 2 or multiprocessing.current_process().daemon:  # A daemon may have no children.
        yield (job.run() for job in jobs)
        return
    # Forked workers have the jobs and the open files already, and do not run the caller's script again.
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start_worker, (jobs,))
    try:
        yield pool.map(_run_inherited, range(len(jobs)), chunksize=_JOBS_PER_MESSAGE)
    except BrokenProcessPool as error:
        raise ModelError("a process of the export was killed, perhaps for lack of memory") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(jobs: Sequence[Job]) -> None:
    global _inherited
    _inherited = jobs
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_inherited(index: int) -> Any:
    return _inherited[index].run()
