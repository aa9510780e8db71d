"""Runs the benchmark's command on shrunken workloads. No time is judged."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from bench import workloads


def bench(target, *arguments):
    command = [sys.executable, "-m", "bench", "cuda" if target.on_gpu else "cpu", "--tiny", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True, check=False)
    return done, [json.loads(line) for line in done.stdout.splitlines()]


def test_every_cell_gets_a_row(target):
    routes = (
        {"nibble": "ep"} if target.route == "ep" else {"nibble-custom-op": "custom_op", f"ort-{target.backend}": "ort"}
    )
    done, rows = bench(target, "--routes", *routes.values())
    assert done.returncode == 0, done.stderr
    names = [f"tiny {workload.name}" for workload in (workloads.GPU if target.on_gpu else workloads.CPU)]
    cells = [(name, peer, count) for name in names for peer in routes for count in (1, 16)]
    assert [(row["case"], row["peer"], row["rows"]) for row in rows] == cells, done.stdout
    assert all(name in done.stderr.partition("us per layer")[2] for name in names), done.stderr


@pytest.mark.targets("cpu-ep", "mock-ep")
def test_sweep_times_every_variant(target):
    done, rows = bench(target, "--sweep", "--only", "gpt-oss|granite.*level0", "--rows", "2")
    assert done.returncode == 0, done.stderr
    forced = {row["peer"]: row["variants"] for row in rows if not row["peer"].startswith(("nibble", "ort"))}
    assert forced == {variant: [variant] for variant in target.variants("QMoE")}, done.stdout


@pytest.mark.targets("cpu-ep")
def test_a_failure_spares_the_other_figures(target):
    done, rows = bench(target, "--variant", "fastest", "--only", "level0", "--rows", "1")
    assert done.returncode == 1 and done.stderr.count("FAILED") == 2, done.stderr
    assert [row["peer"] for row in rows] == ["ort-cpu", "ort-cpu"], done.stdout


def test_shortened_workloads_still_overflow_the_cache():
    for workload in map(workloads.Workload.shortened, workloads.GPU):
        assert workload.layers * workload.weight_bytes(1) >= workloads.COLD_BYTES
