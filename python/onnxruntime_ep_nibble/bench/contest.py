"""Times each peer on each workload, one at a time.

The timing is done in a child process, which is replaced after a failure: a fault leaves a CUDA context unusable.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime as ort

import onnxruntime_ep_nibble as nibble

from .._runtime import ORT_CUDA, Target, UnavailableError
from ..nodes.layers import Dense
from . import sessions
from .figures import Results, Row
from .peers import PEERS
from .process import children
from .workloads import Workload


def choose_backend(device: str) -> str:
    kind = nibble._choose(device)[0].partition(":")[0] if device == "auto" else device
    Target(kind, "ep").device()
    return kind


def _lack(peer: str, backend: str) -> str | None:
    """Why the peer cannot be timed here."""
    if backend not in PEERS[peer].backends:
        return f"it runs only on {' and '.join(PEERS[peer].backends)}"
    if backend == "cuda" and PEERS[peer].route in ("ort", "custom_op"):
        return None if ORT_CUDA in ort.get_available_providers() else "onnxruntime-gpu is not installed"
    packages = ("torch",) if (peer, backend) == ("floor", "cuda") else PEERS[peer].packages
    return next((f"{name} is not installed" for name in packages if not importlib.util.find_spec(name)), None)


def can_time(peer: str, backend: str) -> bool:
    """Says why not, if not."""
    if lack := _lack(peer, backend):
        _report(f"Skipped {peer}: {lack}")
    return lack is None


def choose_peers(backend: str, asked: Sequence[str]) -> list[str]:
    for peer in asked:
        if lack := _lack(peer, backend):
            raise UnavailableError(f"cannot time {peer}: {lack}")
    wanted = [peer for peer in PEERS if (peer in asked if asked else backend in PEERS[peer].backends)]
    return [peer for peer in wanted if can_time(peer, backend)]


@dataclass(frozen=True)
class Job:
    peer: str
    label: str
    work: Callable[[], Iterable[Row | Exception]]


@dataclass
class Outcome:
    rows: list[Row] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    process_in_doubt: bool = False


def _perform(job: Job) -> Outcome:
    """In the child. Errors travel as text, because those of the peers' libraries may not pickle."""
    outcome = Outcome()
    try:
        for item in job.work():
            if isinstance(item, Exception):
                outcome.errors.append(str(item))
            else:
                outcome.rows.append(item)
    except Exception as error:
        outcome.errors.append(f"{type(error).__name__}: {' '.join(str(error).split())[:500]}")
        outcome.process_in_doubt = not isinstance(error, UnavailableError)
    return outcome


def _call(module: str, function: str, *arguments: object) -> Any:
    """Imports late, so that only a child that needs PyTorch loads it."""
    return getattr(importlib.import_module(f".{module}", __package__), function)(*arguments)


def _rates(backend: str) -> list[Row]:
    return [_call("cublas" if backend == "cuda" else "cpu_floor", "rates")]


def device_rates(backend: str) -> Row:
    with children(1) as child:
        return child.submit(_rates, backend).result()[0]


def _report(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Contest:
    backend: str
    variant: str | None
    results: Results

    def run(self, peers: Sequence[str], workloads: Sequence[Workload]) -> None:
        _report(f"Device: {Target(self.backend, 'ep').device().ep_metadata['name']}; ONNX Runtime {ort.__version__}")
        with tempfile.TemporaryDirectory(prefix="nibble-bench-") as folder:
            self._run_jobs(list(self._session_jobs(peers, workloads, Path(folder))))
        standard = [workload for workload in workloads if not workload.extra]
        if "humming" in peers and standard:
            self._compile_humming(standard)
        self._run_jobs(list(self._library_jobs(peers, standard)))

    def _session_jobs(self, peers: Sequence[str], workloads: Sequence[Workload], folder: Path) -> Iterator[Job]:
        for workload in workloads:
            for peer in peers:
                if route := PEERS[peer].route:
                    for entry in sessions.entries(peer, self.backend, workload):
                        work = partial(sessions.time_entry, Target(self.backend, route), entry, workload)
                        yield Job(entry.name, workload.label, partial(work, self.variant, folder))

    def _library_jobs(self, peers: Sequence[str], workloads: Sequence[Workload]) -> Iterator[Job]:
        if "floor" in peers:
            yield Job("floor", "the device's rates", partial(_rates, self.backend))
        for workload in workloads:
            has_cublas = isinstance(workload.layer, Dense) and not workload.w4a8
            for peer in peers:
                if peer == "humming" or (peer == "cublas" and has_cublas):
                    yield Job(peer, workload.label, partial(_call, peer, "time_workload", workload))

    def _compile_humming(self, workloads: Sequence[Workload]) -> None:
        """Side by side, while nothing is timed. A failure here recurs in the timing, and is reported there."""
        start = time.perf_counter()
        with children(min(len(workloads), len(os.sched_getaffinity(0)))) as pool:
            wait([pool.submit(_call, "humming", "compile_kernels", workload) for workload in workloads])
        _report(f"Compiled Humming's kernels ({time.perf_counter() - start:.1f} s)")

    def _run_jobs(self, pending: list[Job]) -> None:
        while pending:
            with children(1) as child:
                while pending and self._run_job(child, pending.pop(0)):
                    pass

    def _run_job(self, child: ProcessPoolExecutor, job: Job) -> bool:
        """Returns whether the child is fit for another."""
        start = time.perf_counter()
        try:
            outcome = child.submit(_perform, job).result()
        except BrokenExecutor:
            outcome = Outcome(errors=["its process died"], process_in_doubt=True)
        for row in outcome.rows:
            self.results.add(row)
        if outcome.rows:
            figures = "".join(f" {row['us']:.1f}" for row in outcome.rows if "us" in row)
            _report(f"{job.label}, {job.peer}:{figures and figures + ' us'} ({time.perf_counter() - start:.1f} s)")
        ours = job.peer.startswith("nibble")
        for error in outcome.errors:
            _report(f"{'FAILED' if ours else 'Skipped'} {job.label}, {job.peer}: {error}")
        self.results.failures += ours and bool(outcome.errors)
        return not outcome.process_in_doubt
