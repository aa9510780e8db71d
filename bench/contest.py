"""Who is timed on a workload, and under what name."""

from __future__ import annotations

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnxruntime as ort

from tests.ops.layers import Dense, Experts
from tests.ops.runtime import Target

from .measure import Fixture
from .workloads import Workload

Row = dict[str, Any]
OUR_PEER_NAMES = {"ep": "nibble", "custom_op": "nibble-custom-op"}


@dataclass(frozen=True)
class Contest:
    backend: str
    routes: tuple[str, ...]
    variant: str | None = None
    sweep: bool = False

    def entrants(self, route: str) -> Iterator[tuple[str, str | None]]:
        """Peer names, each with the variant that it forces."""
        if route == "ort":
            yield f"ort-{self.backend}", None
            return
        yield OUR_PEER_NAMES[route], self.variant
        if self.sweep:
            # Not named "nibble...", so that a score of the best peer of that name is a score of the planner.
            yield from ((variant, variant) for variant in Target(self.backend, route).variants("QMoE"))


@dataclass
class Results:
    rows: list[Row] = field(default_factory=list)
    failures: int = 0

    def add(self, row: Row) -> None:
        self.rows.append(row)
        print(json.dumps(row), flush=True)

    def fail(self, what: str, error: BaseException) -> None:
        self.failures += 1
        print(f"FAILED {what}: {type(error).__name__}: {str(error)[:500]}", file=sys.stderr, flush=True)


def _for_ort(workload: Workload, backend: str) -> Workload:
    """The form that ORT's own provider is meant to be given."""
    layer = workload.layer
    if backend == "cuda":
        return replace(workload, layer=replace(layer, cuda_shape=True)) if isinstance(layer, Experts) else workload
    # QMoE has the attribute from ORT 1.32 on; an older one has only its default precision.
    if isinstance(layer, Dense) or tuple(map(int, ort.__version__.split(".")[:2])) >= (1, 32):
        return replace(workload, layer=replace(layer, attributes={"accuracy_level": workload.accuracy_level}))
    return workload


def _time_entrant(fixture: Fixture, target: Target, peer: str, variant: str | None, results: Results) -> None:
    workload, start = fixture.workload, time.perf_counter()
    options = {"accuracy_level": str(workload.accuracy_level)} | ({"variant": variant} if variant else {})
    session = target.session(fixture.model, options, threads=len(os.sched_getaffinity(0)), cuda_graphs=True)
    print(f"{workload.name}: {peer} loaded in {time.perf_counter() - start:.1f} s", file=sys.stderr, flush=True)
    for rows in workload.rows:
        try:
            timing = fixture.time(target, session, rows)
        except ArithmeticError as error:
            results.fail(f"{workload.name}, {rows} rows, {peer}", error)
            continue
        results.add(
            {
                "case": workload.name,
                "rows": rows,
                "peer": peer,
                "us": round(timing.microseconds, 2),
                "bytes": workload.least_bytes(rows),
                "ops": workload.operations(rows),
                "error": float(f"{timing.error:.2g}"),
                "variants": timing.variants,
            }
        )


def run(contest: Contest, workload: Workload) -> Results:
    results, fixture = Results(), None
    with tempfile.TemporaryDirectory(prefix="nibble-bench-") as folder:
        for route in contest.routes:
            target = Target(contest.backend, route)
            target.require()
            form = _for_ort(workload, contest.backend) if route == "ort" else workload
            if fixture is None or fixture.workload != form:
                fixture = Fixture(form, Path(tempfile.mkdtemp(dir=folder)))
            for peer, variant in contest.entrants(route):
                try:
                    _time_entrant(fixture, target, peer, variant, results)
                except Exception as error:
                    results.fail(f"{workload.name}, {peer}", error)
    return results
