"""Runs `nibble bench --decoder` on a shrunken graph. No time is judged."""

import json

import pytest

from onnxruntime_ep_nibble.cli import main

from .command import assert_refused, nibble, output


@pytest.mark.targets("cuda-ep", "cuda-custom_op", "mock-ep")
def test_every_step_gets_a_row(target):
    peer = "nibble" if target.route == "ep" else "nibble-custom-op"
    printed = output(nibble("bench", "--decoder", "--tiny", f"--peer={peer}", "--decode-steps=20"))
    rows = [json.loads(line) for line in printed.splitlines()]
    assert {row["peer"] for row in rows} == {peer} and "load_s" in rows[0], rows
    steps = [(row["step"], row["batch"], row["context"]) for row in rows if "tokens_per_s" in row]
    assert steps == [("decode", 1, 8), ("decode", 3, 8), ("prefill", 1, 12)], rows
    if peer == "nibble":
        assert rows[2]["decode_steps"] == 20 and rows[2]["cache_bytes"] == 2 * 2 * 16 * 64 * 2, rows


@pytest.mark.targets("cuda-ep", "mock-ep")
def test_a_failure_is_reported(target):
    done = nibble("bench", "--decoder", "--tiny", "--peer=nibble", "--option=speed=11")
    assert_refused(done, "the decoder failed on nibble")
    assert "speed" in done.stderr and not done.stdout, done.stderr


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (["--decoder", "--tokens=4"], 2, "'--tokens' does not go with --decoder"),
        (["--decoder", "granite"], 2, "MODEL"),
        (["--decoder", "--device=cpu"], 2, "runs on cuda"),
        (["--decode-steps=4"], 2, "'--decode-steps' needs --decoder"),
        (["--decoder", "--peer=humming"], 1, "humming cannot run a whole decoder"),
    ],
)
def test_a_bad_flag_is_named(capsys, flags, status, cause):
    assert main(["bench", *flags]) == status
    assert cause in capsys.readouterr().err.splitlines()[-1]
