"""Draws time over the floor against tokens, a panel per workload. With no floor measured, it draws the time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from .figures import Line, columns

_COLOURS = {"Nibble": "C3", "Nibble custom op": "C1", "ORT": "C0", "Humming": "C2", "cuBLAS f16": "C7"}


def check_path(path: Path) -> None:
    """Fails now, rather than after the timing."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"the plot's name must end in .png, .svg or .pdf: {path}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent} for the plot")


def draw(lines: Sequence[Line], path: Path) -> None:
    workloads = list(dict.fromkeys(line.workload for line in lines))
    across = len(workloads) if len(workloads) < 4 else 2 if len(workloads) == 4 else 3
    down, relative = math.ceil(len(workloads) / across), all(line.floor for line in lines)
    figure = Figure(figsize=(max(6, 4 * across), 2.7 * down + 0.8), layout="constrained")
    for place, workload in enumerate(workloads, 1):
        axes = figure.add_subplot(down, across, place)
        _panel(axes, [line for line in lines if line.workload == workload], relative)
    curves = {curve.get_label(): curve for axes in figure.axes for curve in axes.lines}
    titles = columns(lines)
    figure.legend([curves[title] for title in titles], titles, loc="outside upper center", ncols=5, frameon=False)
    figure.supxlabel("Tokens")
    figure.supylabel("Time / floor (lower is faster)" if relative else "Microseconds")
    figure.savefig(path, dpi=110)


def _panel(axes: Axes, lines: list[Line], relative: bool) -> None:
    for title in reversed(columns(lines)):  # ours last, on top
        shown = [line for line in lines if title in line.times]
        heights = [line.times[title] / (line.floor if relative and line.floor else 1) for line in shown]
        axes.loglog(
            [line.tokens for line in shown], heights, "o-", markersize=4, color=_COLOURS.get(title), label=title
        )
    if relative:
        axes.axhline(1, color="black", linestyle=":", linewidth=1)
    axes.set_title(lines[0].workload, fontsize=10)
    axes.set_xticks([line.tokens for line in lines], [str(line.tokens) for line in lines])
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7) if relative else (1, 3)))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
