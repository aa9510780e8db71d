"""The tables of docs/offload-speed.md, from the rows that `nibble bench-offload` prints."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxruntime_ep_nibble.bench.figures import Row
from onnxruntime_ep_nibble.bench.table import markdown

Rows = Sequence[Row]


def _where(rows: Rows, **wanted: object) -> list[Row]:
    return [row for row in rows if all(row.get(key) == value for key, value in wanted.items())]


def _cases(rows: Rows) -> dict[str, list[Row]]:
    """By a title that names the model and its settings."""
    cases: dict[str, list[Row]] = {}
    for row in rows:
        settings = (value if key == "gpu_memory" else f"`{key}={value}`" for key, value in row["settings"].items())
        cases.setdefault(", ".join([row["model"], *settings]), []).append(row)
    return cases


def _best(rows: Rows) -> Row | None:
    return max(rows, key=lambda row: max(row["samples"]), default=None)


def _speed(row: Row | None) -> str:
    return f"{max(row['samples']):,.0f}" if row else ""


def _step(row: Row) -> str:
    return f"{'Decode at' if row['step'] == 'decode' else 'Prefill of'} {row['context']:,}"


def _scaled(value: float | None, unit: float = 1e9, decimals: int = 2) -> str:
    return "" if value is None else f"{value / unit:,.{decimals}f}"


def _steps(rows: Rows, **wanted: object) -> list[list[Row]]:
    """For each step and context that a wanted row has, the rows of all peers."""
    steps = sorted({(row["step"], row["context"]) for row in _where(rows, **wanted) if "samples" in row})
    return [_where(rows, step=step, context=context) for step, context in steps]


def beside_llama(rows: Rows) -> str:
    body = []
    for title, case in _cases(rows).items():
        for step in _steps(case, peer="llama.cpp"):
            if (ours := _best(_where(step, expert_cache=0))) and (theirs := _best(_where(step, peer="llama.cpp"))):
                ratio = f"{max(ours['samples']) / max(theirs['samples']):.2f}"
                peer = [f"`{theirs['flags']}`", _scaled(theirs["peak_gpu_bytes"])]
                body.append([title, _step(ours), _speed(ours), _speed(theirs), ratio, *peer])
    return markdown(["Tokens per second", "Step", "Nibble", "llama.cpp", "Times as fast", "Its flags", "Its GB"], body)


def options(rows: Rows) -> str:
    """Each row is a decode's, with one option."""
    body = []
    for row in rows:
        option = "=".join([*row["settings"].items()][-1])
        body.append([f"`{option}`", _speed(row), f"{min(row['samples']):,.0f}"])
    return markdown(["Tokens per second", "Best", "Worst"], body)


def speeds(rows: Rows) -> str:
    body = []
    for title, case in _cases(rows).items():
        for step in _steps(case, peer="nibble"):
            plain, cached = (_best(_where(step, expert_cache=cache)) for cache in (0, 1))
            floor = _scaled(_where(step, peer="nibble")[0]["floor"], 1, 0)
            body.append([title, _step(step[0]), _speed(cached), floor, _speed(plain)])
    return markdown(["Tokens per second", "Step", "Nibble", "At the floor", "Without the expert cache"], body)


def memory(rows: Rows) -> str:
    sizes = ("peak_gpu_bytes", "gpu_expert_bytes", "host_expert_bytes", "ram_bytes", "peak_ram_bytes")
    body = [
        [title, *(_scaled(max(row[size] or 0 for row in loads) or None) for size in sizes)]
        for title, case in _cases(rows).items()
        if (loads := _where(case, step="memory"))
    ]
    return markdown(["GB", "GPU's peak", "Experts on the GPU", "On the host", "RAM", "RAM's peak"], body)


def soaks(rows: Rows) -> str:
    def cell(sizes: list[int]) -> str:
        return " / ".join(_scaled(size, 1e6, 1) for size in (sizes[0], sizes[-1], max(sizes))) if all(sizes) else ""

    body = [
        [title, f"{row['decode_steps']:,}", str(row["expert_cache"]), cell(row["gpu_bytes"]), cell(row["ram_bytes"])]
        for title, case in _cases(rows).items()
        for row in _where(case, step="soak")
    ]
    return markdown(["MB: first / last / most", "Steps", "`expert_cache`", "GPU", "RAM"], body)


def bandwidths(rows: Rows) -> str:
    body = [
        [title, *(_scaled(find(sizes), decimals=0) for find in (min, max))]
        for key, title in {"ram": "Reading RAM", "pcie": "From pinned RAM to the GPU"}.items()
        if (sizes := [row[key] for row in _where(rows, step="bandwidths") if row[key]])
    ]
    return markdown(["GB/s, behind the floors above", "Least", "Most"], body)


TABLES: dict[str, Callable[[Rows], str]] = {
    "offload-llama": beside_llama,
    "offload-speeds": speeds,
    "offload-memory": memory,
    "offload-soak": soaks,
    "offload-bandwidths": bandwidths,
}
