"""Runs `nibble bench --decoder` on a shrunken graph. No time is judged."""

import json
from dataclasses import asdict

import onnx
import pytest

from nibble_models.export import export
from nibble_models.recipes import RECIPES, Choice
from onnxruntime_ep_nibble.bench.decoder_floor import Work
from onnxruntime_ep_nibble.bench.random_export import write_random_export
from onnxruntime_ep_nibble.bench.shapes import SHAPES, TINY
from onnxruntime_ep_nibble.cli import main
from tests.decoder.test_models import editing
from tests.models import tiny
from tests.ops.dequantized import as_dequantized

from .command import assert_refused, nibble, output


@pytest.mark.targets("cpu-ep", "cuda-ep", "mock-ep")
def test_every_step_gets_a_row(target):
    printed = output(
        nibble("bench", "--decoder", "--tiny", "--peer=nibble", f"--device={target.kind}", "--decode-steps=20")
    )
    load, *speeds, memory = map(json.loads, printed.splitlines())
    steps = [(row["step"], row["context"]) for row in speeds if row["tokens_per_s"] > 0]
    assert steps == [("prefill", 8), ("decode", 8), ("prefill", 40), ("decode", 40)], speeds
    assert load["load_s"] > 0 and memory["decode_steps"] == 20, (load, memory)


def test_a_model_of_ones_own(exported, capsys):
    assert main(["bench", str(exported), "--decoder", "--device=cpu", "--tokens=5", "--decode-steps=1"]) == 0
    rates, _, prefill, decode, _ = map(json.loads, capsys.readouterr().out.splitlines())
    assert prefill["context"] == decode["context"] == 5 and prefill["floor_tokens_per_s"] > 0
    assert decode["floor_tokens_per_s"] == pytest.approx(1e12 * rates["memory_tb_s"] / decode["bytes"], rel=1e-3)


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_generates(capsys, shape):
    flags = ["--tiny", "--peer=nibble", "--device=cpu", "--tokens=5", "--decode-steps=1"]
    assert main(["bench", "--decoder", f"--shape={shape}", *flags]) == 0
    assert [json.loads(line).get("context") for line in capsys.readouterr().out.splitlines()] == [None, 5, 5, None]


def test_the_floor_counts_the_chosen_experts_the_caches_and_the_state(tmp_path):
    write_random_export(SHAPES["qwen3.5-35b-a3b"] | TINY, tmp_path, Choice(bits=4))
    work = Work(tmp_path / "model.onnx", 256)
    rounded = 64 * (136 + 2 * (8 + 1) * 3 * 64 + (768 + 256) + (1536 + 512))  # Head, experts, delta, attention.
    floats, state = 64 * (2 * (256 + 1) + 4), 2 * 128 * 128
    assert work.decode(10) == {"bytes": rounded * 9 // 16 + 2 * floats + 2 * 4 * state + 10 * 2 * 256 * 2}
    assert work.prefill(3)["ops"] == 2 * (3 * (rounded + floats) - 2 * 64 * 136 + (1 + 2 + 3) * 2 * 2 * 256)


def test_the_floor_counts_dequantized_weights(tmp_path):
    write_random_export(SHAPES["granite-1b"] | TINY, tmp_path, Choice(bits=4))
    before = Work(tmp_path / "model.onnx", 32).prefill(3)
    with editing(tmp_path / "model.onnx") as graph:
        as_dequantized(graph, transposes=True)
    zero_points = 64 * (136 + 2 * (128 + 64)) // 32 // 2
    assert Work(tmp_path / "model.onnx", 32).prefill(3) == before | {"bytes": before["bytes"] + zero_points}


@pytest.mark.parametrize("choice", [*map(Choice, RECIPES), Choice(bits=4), Choice(block_size=16)], ids=str)
@pytest.mark.parametrize("tied", [False, True])
def test_random_weights_are_stored_as_a_checkpoints_are(tmp_path, choice, tied):
    def layout(folder):
        graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
        return {
            each.name: (each.dims, each.data_type)
            for each in graph.initializer
            if each.name.endswith(("qweight", "scales", "zero_points"))
        }

    config, weights = tiny.CONFIG | {"tie_word_embeddings": tied}, tiny.tensors()
    weights |= {} if tied else {"lm_head.weight": weights["model.embed_tokens.weight"][::-1].copy()}
    checkpoint = tiny.write_checkpoint(tmp_path / "checkpoint", weights, config)
    export(checkpoint, tmp_path / "export", **asdict(choice))
    write_random_export(config, tmp_path, choice)
    assert layout(tmp_path) == layout(tmp_path / "export") != {}


def test_a_failure_is_reported():
    assert_refused(nibble("bench", "--decoder", "--tiny", "--peer=nibble", "--option=speed=11"), "speed")


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (["--decoder", "--only=x"], 2, "'--only' does not go with --decoder"),
        (["--decoder", "--shape=glm-4.7-flash", "folder"], 2, "'--shape' does not go with MODEL"),
        (["--decode-steps=4"], 2, "'--decode-steps' needs --decoder"),
        (["--bits=4"], 2, "'--bits' needs --decoder"),
        (["--decoder", "--recipe=best"], 1, "there is no recipe 'best'"),
        (["--decoder", "--peer=humming"], 2, "times nibble alone"),
    ],
)
def test_a_bad_flag_is_named(capsys, flags, status, cause):
    assert main(["bench", *flags]) == status
    assert cause in capsys.readouterr().err.splitlines()[-1]
