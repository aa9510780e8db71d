"""The benchmark's figures: kept as rows of JSON, and gathered into the lines of a table."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Row = dict[str, Any]
# Ends the name of a peer that ran with int8 activations.
W4A8 = "-w4a8"
# A column is the fastest of the peers whose names start so. The first match counts.
COLUMNS = {
    "nibble-custom-op": "Nibble custom op",
    "nibble": "Nibble",
    "ort": "ORT",
    "humming": "Humming",
    "cublas": "cuBLAS f16",
}


@dataclass
class Results:
    path: Path | None = None
    rows: list[Row] = field(default_factory=list)
    failures: int = 0

    def __post_init__(self) -> None:
        if self.path:
            self.path.touch()  # fails before anything is timed

    def add(self, row: Row) -> None:
        self.rows.append(row)
        if self.path:
            with self.path.open("a") as file:
                print(json.dumps(row), file=file)


@dataclass
class Line:
    """One workload at one token count, in microseconds."""

    workload: str
    tokens: int
    floor: float | None
    times: dict[str, float] = field(default_factory=dict)


def load(paths: Sequence[Path]) -> list[Row]:
    rows = []
    for path in paths:
        for number, text in enumerate(path.read_text("utf-8-sig", errors="replace").splitlines(), 1):
            try:
                rows += [_checked(json.loads(text))] if text.strip() else []
            except ValueError as error:
                raise ValueError(f"line {number} of {path} is not a saved figure: {error}") from error
    return rows


def _checked(row: object) -> Row:
    if not isinstance(row, dict):
        raise ValueError("it is not an object")
    if missing := {"rows", "peer", "us"} - row.keys() if "case" in row else None:
        raise ValueError(f"it lacks {', '.join(sorted(missing))}")
    return row


def _floor(row: Row, rates: Row | None) -> float | None:
    if rates is None or "bytes" not in row:
        return None
    tera_operations = rates.get("int8_tops" if row["peer"].endswith(W4A8) else "float_tflops", float("inf"))
    return float(max(row["bytes"] / rates["memory_tb_s"], row["ops"] / tera_operations) / 1e6)


def rates(rows: Sequence[Row]) -> Row | None:
    """The device's ceilings, as last measured."""
    return next((row for row in reversed(rows) if "memory_tb_s" in row), None)


def lines(rows: Sequence[Row], only: str = "") -> list[Line]:
    ceilings = rates(rows)
    latest = {(row["case"], row["rows"], row["peer"]): row for row in rows if "case" in row}
    gathered: dict[str, dict[int, Line]] = {}
    for (case, tokens, peer), row in latest.items():
        workload = f"{case} w4a8" if peer.endswith(W4A8) else case
        if re.search(only, workload):
            line = gathered.setdefault(workload, {}).setdefault(tokens, Line(workload, tokens, _floor(row, ceilings)))
            column = next((title for start, title in COLUMNS.items() if peer.startswith(start)), peer)
            line.times[column] = min(row["us"], line.times.get(column, float("inf")))
    return [line for by_tokens in gathered.values() for _, line in sorted(by_tokens.items())]


def columns(lines: Sequence[Line]) -> list[str]:
    """Those that have a figure, ours first."""
    present = dict.fromkeys(column for line in lines for column in line.times)
    return [title for title in dict.fromkeys(["Nibble", *COLUMNS.values(), *present]) if title in present]
