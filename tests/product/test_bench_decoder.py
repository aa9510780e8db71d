"""Runs `nibble bench --decoder` on a shrunken graph. No time is judged."""

import json

import pytest

from onnxruntime_ep_nibble.cli import main

from .command import assert_refused, nibble, output


@pytest.mark.targets("cpu-ep", "cuda-ep", "mock-ep")
def test_every_step_gets_a_row(target):
    printed = output(nibble("bench", "--decoder", "--tiny", f"--device={target.kind}", "--decode-steps=20"))
    load, *speeds, memory = map(json.loads, printed.splitlines())
    steps = [(row["step"], row["context"]) for row in speeds if row["tokens_per_s"] > 0]
    assert steps == [("prefill", 8), ("decode", 8), ("prefill", 40), ("decode", 40)], speeds
    assert load["load_s"] > 0 and memory["decode_steps"] == 20, (load, memory)


def test_a_model_of_ones_own(exported, capsys):
    assert main(["bench", str(exported), "--decoder", "--device=cpu", "--tokens=5", "--decode-steps=1"]) == 0
    assert [json.loads(line).get("context") for line in capsys.readouterr().out.splitlines()] == [None, 5, 5, None]


def test_a_failure_is_reported():
    assert_refused(nibble("bench", "--decoder", "--tiny", "--option=speed=11"), "speed")


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (["--decoder", "--only=x"], 2, "'--only' does not go with --decoder"),
        (["--decode-steps=4"], 2, "'--decode-steps' needs --decoder"),
        (["--decoder", "--peer=humming"], 2, "times nibble alone"),
    ],
)
def test_a_bad_flag_is_named(capsys, flags, status, cause):
    assert main(["bench", *flags]) == status
    assert cause in capsys.readouterr().err.splitlines()[-1]
