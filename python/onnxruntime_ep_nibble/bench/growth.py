"""How a layer's time and memory on the CPU grow with ten times the tokens."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from .._log import FATAL
from .._runtime import Target, usable_threads
from .process import MIB, children, peak_bytes, reset_peak
from .sessions import Fixture, plugin_options
from .table import markdown
from .timing import wall_microseconds
from .workloads import Workload

FACTOR = 10
TURNS = 5


def _measure(workload: Workload, variant: str | None) -> list[str]:
    """In a child. The smaller size runs ten times in a turn, so that both sizes are open to noise for as long."""
    fixture = Fixture(workload)
    with tempfile.TemporaryDirectory(prefix="nibble-bench-") as folder:
        session = Target("cpu", "ep").session(
            fixture.write_model(Path(folder), {}),
            plugin_options(workload, variant),
            log_level=FATAL,
            threads=usable_threads(),
        )
    few, many = runs = [partial(session.run, None, fixture.inputs(rows)) for rows in workload.rows]
    before, memory = reset_peak(), []
    for run in runs:
        run()
        memory.append(max(peak_bytes() - before, 1) / MIB)
    turns = [
        (sum(wall_microseconds(few) for _ in range(FACTOR)) / FACTOR, wall_microseconds(many)) for _ in range(TURNS)
    ]
    times = [min(taken) / 1e3 for taken in zip(*turns, strict=True)]
    cells = (f"{figure:.1f}" for small, large in (times, memory) for figure in (small, large, large / small))
    return [workload.label, *cells]


def measure(workloads: Sequence[Workload], tokens: int, variant: str | None) -> str:
    """A Markdown table."""
    sizes, body = (tokens, FACTOR * tokens), []
    for workload in workloads:
        with children(1) as child:
            body.append(child.submit(_measure, replace(workload, layers=1, rows=sizes), variant).result())
    titles = (title for unit in ("ms", "MiB") for title in (*(f"{unit} at {size}" for size in sizes), "Growth"))
    return markdown(["Tokens", *titles], body)
