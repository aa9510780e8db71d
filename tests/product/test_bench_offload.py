"""Runs `nibble bench-offload` on shrunken graphs. No time is judged."""

import json
from types import SimpleNamespace

import onnx
import pynvml
import pytest

import offload_tables
from nibble_models.recipes import Choice
from onnxruntime_ep_nibble import load
from onnxruntime_ep_nibble.bench.gpu_watch import GpuWatch
from onnxruntime_ep_nibble.bench.random_export import write_random_export
from onnxruntime_ep_nibble.bench.shapes import SHAPES, TINY
from onnxruntime_ep_nibble.cli import main

from .command import nibble, output

LLAMA_BENCH = """#!/bin/sh
case "$LLAMA_ARG_CTX_SIZE $*" in
  '40 '*' -d 8 -ncmoe 1') echo '{"samples_ts": [3, 5]}' ;;
  '40 '*' -p 40 '*) echo '{"samples_ts": [7]}'; echo '{"samples_ts": [9]}' ;;
esac
"""


def cells(table):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


@pytest.mark.targets("cuda-ep", "mock-ep")
def test_a_split_model_is_timed_beside_llama_bench(target, tmp_path):
    program = tmp_path / "llama-bench"
    program.write_text(LLAMA_BENCH)
    program.chmod(0o755)
    flags = ["--shape=gpt-oss-20b", "--tiny", "--gpu-memory=2GB", "--option=host_experts=0.5", "--expert-cache=0"]
    flags += [f"--llama-bench={program}", f"--gguf={program}", "--llama-decode=-ncmoe 1", "--llama-prefill=-ub 8,16"]
    rows = list(map(json.loads, output(nibble("bench-offload", *flags, "--repeats=1", "--soak=3")).splitlines()))
    rates, _, decode, _, _, soak, memory, *_ = rows
    assert memory["cap"] == 2e9 and memory["host_expert_bytes"] == pytest.approx(memory["gpu_expert_bytes"], rel=0.1)
    assert decode["floor"] == pytest.approx(rates["ram"] / (memory["host_expert_bytes"] * 4 / 32), rel=1e-3)
    assert soak["decode_steps"] == 3 and len(soak["gpu_bytes"]) == len(soak["ram_bytes"]) == 2
    assert target.backend == "mock" or 0 < max(soak["gpu_bytes"]) <= memory["peak_gpu_bytes"]
    tables = {name: cells(table(rows)) for name, table in offload_tables.TABLES.items()}
    assert [(line[1], line[3]) for line in tables["offload-llama"]] == [("Decode at 8", "5"), ("Prefill of 40", "9")]
    assert all(tables.values()), tables


@pytest.mark.parametrize("shape", ["gpt-oss-20b", "qwen3.5-35b-a3b", "nemotron-3-nano"])
def test_repeated_experts_are_tensors_of_their_own_in_one_place(tmp_path, shape):
    write_random_export(SHAPES[shape] | TINY | {"hybrid_override_pattern": "ME*E"}, tmp_path, Choice(), True)
    graph = onnx.load(tmp_path / "model.onnx", load_external_data=False).graph
    places = {tensor.name: list(tensor.external_data) for tensor in graph.initializer}
    first, second = (node.input for node in graph.node if node.op_type == "QMoE")
    assert set(first) & set(second) <= {""}
    assert all(places[first[index]] == places[second[index]] != [] for index in (2, 3, 5, 6))
    with load(tmp_path, "cpu") as model:
        [answer] = model.generate([[1, 2, 3]], max_tokens=2, ignore_eos=True)
    assert len(answer.token_ids) == 2


def test_the_watch_keeps_the_peak_of_the_processes_that_come_later(monkeypatch):
    held = {1: 500}

    def processes(_):
        return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in held.copy().items()]

    monkeypatch.setattr(pynvml, "nvmlInit", list)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 1)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", int)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", processes)
    with GpuWatch() as watch:
        for size in (None, 70, 30):
            held[2] = size
            assert watch.sample() == size
    assert watch.peak == 70


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "either MODEL or --shape"),
        (["folder", "--shape=gpt-oss-120b"], "either MODEL or --shape"),
        (["folder", "--llama-decode=-t 4"], "llama.cpp needs --llama-bench"),
    ],
)
def test_a_bad_flag_is_named(capsys, flags, cause):
    assert main(["bench-offload", *flags]) == 2
    assert cause in capsys.readouterr().err
