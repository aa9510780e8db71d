"""`nibble inspect`."""

import json

import numpy as np
import pytest

from onnxruntime_ep_nibble.cli import main
from onnxruntime_ep_nibble.inspection import probe
from onnxruntime_ep_nibble.nodes.graph import Graph
from onnxruntime_ep_nibble.nodes.layers import BF16, F32, MXFP4, NVFP4, Dense, Experts
from tests.decoder.net import Net
from tests.decoder.test_fusion import gated
from tests.models import tiny
from tests.ops.dequantized import Products

from .command import nibble, output


def write_model(folder, *layers):
    """Its nodes have no names."""
    graph, rng = Graph(folder), np.random.default_rng(0)
    for index, layer in enumerate(layers):
        feeds = layer.feeds(rng, 1)
        for role, like in feeds.items():
            graph.input(f"{role}{index}", like)
        graph.add("", layer.node(rng), {role: f"{role}{index}" for role in feeds}, f"y{index}")
        graph.output(f"y{index}", layer.dtype)
    return graph.model()


@pytest.mark.targets("cpu-ep", "cuda-ep", "mock-ep")
def test_every_node_is_accounted_for(target, tmp_path):
    layers = [
        Experts(cuda_shape=True, zeros=True),
        Experts(dtype=BF16, bits=None, activation="relu"),
        Dense(dtype=F32, bits=8, block=64, attributes={"accuracy_level": 4}),
        Experts(dtype=F32, hidden=32, inter=32, experts=65, top_k=65),
    ]
    device = "cuda" if target.on_gpu else "cpu"
    flags = ("--json", "--verify", "--tokens=1", "--tokens=40", f"--device={device}")
    (found,) = json.loads(output(nibble("inspect", write_model(tmp_path, *layers), *flags)))["devices"]
    *taken, declined = found["nodes"]
    expected = [
        {"layout": "sm80", "bits": 4, "block": 32, "zero_points": True, "type": "float16", "inter": 192, "gated": True},
        {"type": "bfloat16", "experts": 6, "top_k": 2, "hidden": 128, "gated": False},
        {"layout": "raw", "bits": 8, "block": 64, "n": 80, "k": 384, "int8_activations": True},
    ]
    for node, facts in zip(taken, expected, strict=True):
        assert node["taken"] and facts.items() <= node["weights"].items() and 0 < node["error"] < node["tolerance"], (
            node
        )
        assert list(node["kernels"]) == ["1", "40"], node
        assert all(names and set(names) <= set(target.variants()) for names in node["kernels"].values()), node
    assert not declined["taken"] and "k is 65" in declined["reason"], declined
    assert 1 <= taken[1]["weights"]["bytes"] / (6 * 2 * 128 * 192 * 2) < 1.5, taken[1]
    assert found["plugin_bytes"] == sum(node["weights"]["bytes"] for node in taken), found
    assert found["other_bytes"] == 65 * 3 * 32 * (16 + 4), found


def test_products_with_dequantized_weights_are_layers(tmp_path, capsys):
    net = Products()
    x = net.input(5, 96)
    biased = net.op("Add", [net.times(net.weights((96, 24), zeros=True), x), net.row(24)], np.add)
    turned = net.times(net.transposed(net.weights((24, 96), np.int8, block=0)), x)
    stated = net.gemm(x, net.weights((32, 96), axis=1), net.input(5, 32), transB=1)
    net.returning(biased, turned, stated, net.times(net.weights((96, 24), block=8), x))
    (tmp_path / "model.onnx").write_bytes(net.model())
    command = ["inspect", str(tmp_path / "model.onnx"), "--device=cpu", "--verify"]
    assert main([*command, "--json"]) == 0
    (found,) = json.loads(capsys.readouterr().out)["devices"]
    taken = [node for node in found["nodes"] if node["taken"]]
    assert len(taken) == 3 and all(node["kernels"] and 0 < node["error"] < node["tolerance"] for node in taken), taken
    assert found["plugin_bytes"] == sum(node["weights"]["bytes"] for node in taken), found
    # The declined product's weights. The Add, which ONNX Runtime has merged away, has no place of its own.
    assert found["other_bytes"] == pytest.approx(96 * 24 // 2 + 12 * 24 * 4, abs=24 * 4), found
    assert main(command) == 0
    text = capsys.readouterr().out
    assert "takes 3 of 4 " in text and "int8 per channel" in text and "weights: a scale covers 8" in text, text


def test_the_text_groups_like_nodes(exported, capsys):
    assert main(["inspect", str(exported), "--device=cpu", "--option=variant=portable", "--tokens=2"]) == 0
    text = capsys.readouterr().out
    cache = tiny.LAYERS * 2 * tiny.HIDDEN // 2 * 4 // 1024
    for part in (
        "takes 7 of 7",
        "2 x QMoE: top 2 of",
        "raw layout",
        "portable at 2 tokens",
        f"{cache} KiB per token",
    ):
        assert part in text
    assert "unknown" not in text and "verified" not in text


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (Experts(**MXFP4), "mxfp4 in blocks of 32, transposed layout"),
        (Experts(**NVFP4), "nvfp4 in blocks of 16, transposed layout"),
        (Dense(bits=2, float_zeros=True, g_idx=True), "int2 in blocks of 32, raw layout, float zero points, g_idx"),
    ],
)
def test_other_formats_are_named_and_verified(tmp_path, capsys, layer, words):
    assert main(["inspect", str(write_model(tmp_path, layer)), "--device=cpu", "--tokens=2", "--verify"]) == 0
    text = capsys.readouterr().out
    assert words in text and "verified: 1 of 1" in text


def test_verify_fails_on_a_wrong_answer(tmp_path, capsys, monkeypatch):
    right = probe.evaluate
    monkeypatch.setattr(probe, "evaluate", lambda *node: right(*node) * 1.01)
    assert main(["inspect", str(write_model(tmp_path, Dense())), "--device=cpu", "--verify"]) == 1
    out, err = capsys.readouterr()
    assert "verified: 0 of 1" in out and "FAILED" in out and "off the reference by" in err


def test_a_model_that_does_not_load_says_why(tmp_path, capsys):
    ambiguous = Experts(inter=128, activation="silu", attributes={"weights_prepacked": None})
    command = ["inspect", str(write_model(tmp_path, ambiguous)), "--device=cpu", "--verify"]
    assert main(command) == 1
    assert "weights_layout" in capsys.readouterr().err
    assert main([*command, "--option=weights_layout=cuda"]) == 0
    assert "sm80 layout" in capsys.readouterr().out


@pytest.mark.targets("cuda-ep", "mock-ep")
def test_the_other_nodes_of_a_region_are_accounted_for(target, tmp_path):
    net = Net()
    table = net.op("Reshape", net.weight(50 * 64), net.constant([50, 64]))  # ONNX Runtime folds it away.
    x = net.dense(net.op("Gather", table, net.given([1])), 24, 64)
    net.returning(net.op("MatMul", net.op("Add", x, net.weight(24)), net.weight(2, 24, 8)))
    (tmp_path / "model.onnx").write_bytes(net.model())
    command = ("inspect", tmp_path / "model.onnx", "--device=cuda", "--tokens=1", "--verify")
    (found,) = json.loads(output(nibble(*command, "--json")))["devices"]
    (dense,) = found["nodes"]
    fates = {kind["op"]: (kind["taken"], bool(kind["reason"]), kind["count"]) for kind in found["other_nodes"]}
    assert fates == {"Gather": (True, False, 1), "Add": (True, False, 1), "MatMul": (False, True, 1)}, found
    assert dense["taken"] and dense["kernels"]["1"] and dense["error"] < dense["tolerance"], dense
    assert found["plugin_bytes"] - dense["weights"]["bytes"] == (50 * 64 + 24) * 4, found
    assert found["other_bytes"] == 2 * 24 * 8 * 4, found
    text = output(nibble(*command))
    assert "Of 3 other nodes, it takes 2." in text and "1 x MatMul, declined: " in text, text


@pytest.mark.targets("cuda-ep", "mock-ep")
def test_both_nodes_of_a_fused_gate_are_verified(target, tmp_path):
    net = Net()
    (tmp_path / "model.onnx").write_bytes(net.returning(*gated(net)).model())
    command = ("inspect", tmp_path / "model.onnx", "--device=cuda", "--tokens=1", "--verify", "--json")
    (found,) = json.loads(output(nibble(*command)))["devices"]
    gate, up, _ = found["nodes"]
    assert gate["weights"] == up["weights"] and all(node["error"] < node["tolerance"] for node in (gate, up)), found
    assert found["plugin_bytes"] == sum(node["weights"]["bytes"] for node in found["nodes"]), found
