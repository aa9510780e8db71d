"""The closing table: microseconds per layer, a line per workload and row count."""

from __future__ import annotations

import statistics

from .contest import Row

# Measured on an H100 80GB HBM3: a device-to-device copy, and an f16 GEMM through cuBLAS.
H100_BYTES_PER_US, H100_OPERATIONS_PER_US = 3.03e6, 760e6


def render(rows: list[Row], with_floor: bool) -> str:
    cells: dict[tuple[str, int], dict[str, float]] = {}
    planned: dict[tuple[str, int], list[str]] = {}
    for row in rows:
        key = row["case"], row["rows"]
        floor = max(row["bytes"] / H100_BYTES_PER_US, row["ops"] / H100_OPERATIONS_PER_US)
        cells.setdefault(key, {"H100-floor": floor} if with_floor else {})[row["peer"]] = row["us"]
        planned.setdefault(key, row["variants"])
    peers = list(dict.fromkeys(peer for times in cells.values() for peer in times))
    lines = [["us per layer", "rows", *peers, "ran"]]
    for (case, count), times in cells.items():
        figures = [f"{times[peer]:.1f}" if peer in times else "-" for peer in peers]
        lines.append([case, str(count), *figures, "+".join(planned[case, count])])
    short = [[word.replace("quant_", "") for word in line] for line in lines]
    return "\n".join([*_aligned(short), *_ratios(list(cells.values()), peers)])


def _aligned(lines: list[list[str]]) -> list[str]:
    first, *middle, _ = (max(map(len, column)) for column in zip(*lines, strict=True))
    return [" ".join([line[0].ljust(first), *map(str.rjust, line[1:-1], middle), line[-1]]) for line in lines]


def _ratios(cells: list[dict[str, float]], peers: list[str]) -> list[str]:
    lines = []
    for ours in (peer for peer in peers if peer.startswith("nibble")):
        for other in (peer for peer in peers if peer.startswith(("ort-", "H100-"))):
            if ratios := [times[other] / times[ours] for times in cells if {ours, other} <= times.keys()]:
                mean = statistics.geometric_mean(ratios)
                lines.append(f"{other} / {ours}: geometric mean {mean:.2f}, least {min(ratios):.2f}")
    return lines
