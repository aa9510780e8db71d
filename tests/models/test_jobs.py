"""An export in many pieces and several processes."""

import os
import signal

import numpy as np
import pytest

from nibble_models import graph, jobs
from nibble_models.errors import ModelError
from nibble_models.export import export

from . import families, saved, tiny
from .running import python
from .test_export import DOWN, same_export
from .test_imports import AWQ, GPTQ, checkpoint_tensors


def spread_out(monkeypatch):
    monkeypatch.setattr(graph, "VALUES_PER_JOB", 5 * 128)
    monkeypatch.setattr(jobs, "_VALUES_PER_PROCESS", 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})


def write_packed(folder, layout, settings):
    return tiny.write_checkpoint(
        folder, checkpoint_tensors(layout), families.GROUPED_CONFIG, quantization_config=settings
    )


WRITERS = {
    "reordered": lambda folder: saved.write_checkpoint(folder, "qwen3_next_tiny"),
    "mxfp4": lambda folder: families.write_checkpoint(folder, "gpt_oss"),
    "transposed": lambda folder: families.write_checkpoint(folder, "gpt_oss_floats"),
    "gptq": lambda folder: write_packed(folder, "v1", GPTQ),
    "awq": lambda folder: write_packed(folder, "awq", AWQ),
}


@pytest.mark.parametrize("case", WRITERS)
def test_it_gives_the_same_files(tmp_path, monkeypatch, case):
    export(checkpoint := WRITERS[case](tmp_path / "checkpoint"), tmp_path / "whole")
    spread_out(monkeypatch)
    export(checkpoint, tmp_path / "pieces")
    assert same_export(tmp_path / "whole", tmp_path / "pieces")


def test_a_worker_s_error_is_reported(tmp_path, monkeypatch):
    spread_out(monkeypatch)
    weights = tiny.tensors()
    weights[DOWN][-1, -1, -1] = np.inf
    with pytest.raises(ModelError, match=f"{DOWN} holds NaN"):
        export(tiny.write_checkpoint(tmp_path / "checkpoint", weights), tmp_path / "out")
    assert os.listdir(tmp_path) == ["checkpoint"]


def test_a_worker_s_death_is_reported(monkeypatch):
    spread_out(monkeypatch)
    with pytest.raises(ModelError, match="was killed"):
        jobs.run_all([jobs.Job(3, lambda: os._exit(9))])


def test_workers_end_with_their_parent():
    """They hold the program's output open, so it has ended only when they have."""
    program = """
import os, signal, time
from nibble_models import jobs
os.sched_getaffinity, parent = lambda _: {0, 1, 2}, os.getpid()
jobs.run_all([jobs.Job(1 << 30, lambda: (os.kill(parent, signal.SIGKILL), time.sleep(30), print("left", flush=True)))])
"""
    process = python("-c", program)
    assert (process.returncode, process.stdout) == (-signal.SIGKILL, "")
