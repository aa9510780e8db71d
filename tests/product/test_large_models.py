"""The commands with a model that is larger than the GPU."""

import json
import os
import re
from unittest import mock

import pytest

from onnxruntime_ep_nibble.cli import main
from onnxruntime_ep_nibble.inspection import report
from tests.engine.large import CONTEXT, MARGIN
from tests.server.running import NAME, REAL, Server

from .command import assert_refused, nibble, output

STREAMING = "--option=stream_tokens=16"


@pytest.fixture(scope="module")
def folder(large_exports):
    return large_exports["recurrent"]


@pytest.fixture(scope="module")
def cap(folder, _workers):
    """A little above the need that a refusal names."""
    done = nibble("run", folder, "--prompt=w1", "--gpu-memory=2MB", NIBBLE_LIBRARY=_workers.mock_plugin)
    assert_refused(done, "gpu_memory allows 2 MB")
    return int(float(re.search(r"needs ([\d.]+) MB on the GPU", done.stderr)[1]) * 1e6) + MARGIN


def placement_line(log):
    [line] = [line for line in log.splitlines() if "host's memory" in line]
    return line


def test_run_places_what_inspect_predicts_with_no_flag(folder, cap, mock_plugin):
    gpu = {"NIBBLE_LIBRARY": mock_plugin, "NIBBLE_MOCK_MEMORY_BYTES": cap}
    found = json.loads(output(nibble("inspect", folder, "--json", **gpu)))
    done = nibble("run", folder, "--prompt=w1", "--max-new-tokens=2", STREAMING, **gpu)
    assert output(done) and found["placement"]["host_experts"] and not found["devices"]
    assert placement_line(done.stderr) == f"Placement: {found['placement']['summary']}"


def test_inspect_needs_no_gpu_and_loads_nothing(folder, capsys):
    command = ["inspect", str(folder), "--device=cpu"]
    with mock.patch.object(report, "load", side_effect=AssertionError):
        assert main([*command, "--gpu-memory=4GB"]) == 0
        assert "All of the model fits" in capsys.readouterr().out
        assert main([*command, "--gpu-memory=100MB", "--json"]) == 1
        out, err = capsys.readouterr()
        refused = json.loads(out)["placement"]
        assert err == f"error: {refused['refusal']}\n" and refused["device"] is None
        assert main([*command, f"--gpu-memory={refused['needed_bytes']}"]) == 0
        assert re.search(r"host .* \d+ of 512 experts", capsys.readouterr().out)


@pytest.mark.parametrize("command", ["run", "serve", "perplexity", "inspect"])
def test_a_wrong_size_is_a_wrong_flag(command, capsys):
    assert main([command, "no/such-model", "--gpu-memory=8"]) == 2
    assert "--gpu-memory" in capsys.readouterr().err


def test_perplexity_leaves_room_for_both_models(folder, cap, mock_plugin, tmp_path):
    (tmp_path / "text").write_text(" ".join(f"w{index}" for index in range(30)))
    flags = f"--against={folder}", f"--text={tmp_path / 'text'}", f"--gpu-memory={2 * cap}", STREAMING
    done = nibble("perplexity", folder, *flags, NIBBLE_LIBRARY=mock_plugin)
    assert float(re.search(r"KL divergence ([\d.]+)", output(done))[1]) < 1e-3
    assert done.stderr.count("Placement: ") == 2


def test_a_server_answers_under_its_cap(folder, cap, mock_plugin):
    gpu = {"NIBBLE_LIBRARY": str(mock_plugin), "NIBBLE_MOCK_MEMORY_BYTES": str(cap)}
    with (
        mock.patch.dict(os.environ, gpu),
        Server(REAL, folder, "--device=cuda", "--threads=2", f"--gpu-memory={cap}", STREAMING) as server,
    ):
        settings = {"max_tokens": 2, "n": 6, "presence_penalty": 1, "ignore_eos": True}
        answer = server.ask("/v1/completions", {"model": NAME, "prompt": [1, 2, 3] * 9} | settings)
        assert json.loads(answer.text)["usage"]["completion_tokens"] == 12
        assert server.client.models.retrieve(NAME).max_model_len == CONTEXT
        assert "gpu_memory allows" in placement_line(server.log())
