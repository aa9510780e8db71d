"""The figures as a Markdown table, and how the peers compare."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence

from .figures import Line, Row, columns

_CEILINGS = {"memory_tb_s": "GB/s", "float_tflops": "GFLOPS", "int8_tops": "int8 GOPS"}


def markdown(header: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    """The first column is aligned to the left, and the others to the right."""
    first, *others = (max(4, *map(len, column)) for column in zip(header, *body, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in others)]
    padded = ([cells[0].ljust(first), *map(str.rjust, cells[1:], others)] for cells in (header, rule, *body))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)


def render(lines: Sequence[Line], rates: Row | None = None) -> str:
    titles, has_floor = columns(lines), any(line.floor for line in lines)
    body = []
    for line in lines:
        times = [line.floor] * has_floor + [line.times.get(title) for title in titles]
        body.append([line.workload, str(line.tokens), *("-" if time is None else f"{time:.1f}" for time in times)])
    table = markdown(["Microseconds", "Tokens", *["Floor"] * has_floor, *titles], body)
    notes = list(_comparisons(lines, titles))
    if rates:
        ceilings = (f"{rates[key] * 1e3:,.0f} {unit}" for key, unit in _CEILINGS.items() if key in rates)
        notes.append(f"- The floor is at the measured {', '.join(ceilings)}.")
    return "\n".join([table, "", *notes]).rstrip()


def _comparisons(lines: Sequence[Line], titles: list[str]) -> Iterator[str]:
    for ours in (title for title in titles if title.startswith("Nibble")):
        for other in (title for title in titles if not title.startswith("Nibble")):
            both = [line.times for line in lines if {ours, other} <= line.times.keys()]
            if ratios := [times[other] / times[ours] for times in both]:
                mean = statistics.geometric_mean(ratios)
                yield f"- {ours} is {mean:.2f}x as fast as {other} by geometric mean, and {min(ratios):.2f}x at worst."
