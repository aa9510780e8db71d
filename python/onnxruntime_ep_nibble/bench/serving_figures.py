"""The rows of `nibble bench --serving`, as a table and a plot."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from .figures import Row
from .table import markdown

_KEY = ("model", "prompt_tokens", "new_tokens", "peer", "step", "clients")
_LATENCIES = {"first": "Time to the first token", "between": "Time between tokens"}
_STEPS = {"generate": "`generate`", "stream": "`stream`", "http": "HTTP"}
_RANKS = {50: ("median", "o-"), 99: ("99th percentile", ".:")}


def latest(rows: Sequence[Row]) -> list[Row]:
    """The last of each figure."""
    return list({tuple(map(row.get, _KEY)): row for row in rows if {*_KEY, "tokens_per_s"} <= row.keys()}.values())


def _title(row: Row) -> str:
    return _STEPS[row["step"]] if row["peer"] == "nibble" else str(row["peer"])


def render(rows: Sequence[Row]) -> str:
    def cells(row: Row) -> list[str]:
        sizes = [f"{row['clients']:,}", f"{row['prompt_tokens']:,} / {row['new_tokens']:,}"]
        times = [[row.get(f"{name}_p{rank}_ms") for rank in _RANKS] for name in _LATENCIES]
        shown = [" / ".join(f"{time:,.{int(time < 100)}f}" for time in pair if time is not None) for pair in times]
        return [f"{row['model']}, {_title(row)}", *sizes, f"{row['tokens_per_s']:,.0f}", *shown]

    header = ["Model", "Requests at once", "In / out", "Output tokens/s", "First token, ms", "Between tokens, ms"]
    return markdown(header, [cells(row) for row in rows])


def curves(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """The rows that can be plotted, by model and load."""
    found: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: row["clients"]):
        if "between_p50_ms" in row and row["step"] != "stream":
            found.setdefault(f"{row['model']}, {row['prompt_tokens']:,} in, {row['new_tokens']:,} out", []).append(row)
    return found


def draw(groups: dict[str, list[Row]], path: Path) -> None:
    figure = Figure(figsize=(10, 3.4 * len(groups) + 0.6), layout="constrained")
    grid = figure.subplots(len(groups), len(_LATENCIES), squeeze=False, sharey="row")
    for (title, rows), panels in zip(groups.items(), grid, strict=True):
        for (name, label), axes in zip(_LATENCIES.items(), panels, strict=True):
            _panel(axes, rows, name)
            axes.set(xlabel=f"{label}, ms")
            axes.set_title(title, fontsize=10)
        panels[0].set(ylabel="Output tokens/s", ylim=(0, 1.1 * max(row["tokens_per_s"] for row in rows)))
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def _panel(axes: Axes, rows: list[Row], name: str) -> None:
    """A median's point is marked with its number of clients."""
    for peer in dict.fromkeys(row["peer"] for row in rows):
        title, colour = ("Nibble", "C3") if peer == "nibble" else (peer, "C0")
        for rank, (meaning, style) in _RANKS.items():
            key = f"{name}_p{rank}_ms"
            if not (shown := [row for row in rows if row["peer"] == peer and key in row]):
                continue
            points = [(row[key], row["tokens_per_s"]) for row in shown]
            axes.semilogx(*zip(*points, strict=True), style, color=colour, label=f"{title}, {meaning}")
            for row, point in zip(shown, points, strict=True) if rank == 50 else ():
                axes.annotate(row["clients"], point, (-4, 4), textcoords="offset points", ha="right", fontsize=8)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3, which="both")
