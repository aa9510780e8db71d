"""The two runners, given steps directly."""

import logging
import random
import shutil
import weakref
from array import array
from unittest import mock

import numpy as np
import onnx
import pytest

from nibble_models.export import export
from nibble_models.folder import GRAPH_FILE, Folder
from nibble_models.placement import nodes_elsewhere
from onnxruntime_ep_nibble.engine import loading, storage
from onnxruntime_ep_nibble.engine.buckets import Sizes, padded
from onnxruntime_ep_nibble.engine.links import Links
from onnxruntime_ep_nibble.engine.memory import HOST, OutOfMemoryError
from onnxruntime_ep_nibble.engine.single import SingleSequence
from onnxruntime_ep_nibble.engine.step import NONE, Part
from tests.decoder.net import on_providers
from tests.models import cases, saved, tiny
from tests.models.running import all_logits
from tests.models.test_saved import ON_GPU

from .mixing import Mixer, row_errors

# A window, gated delta layers, Mamba, a short convolution, and a latent cache.
KINDS = ["gemma4_tiny", "qwen3_5_moe_tiny", "nemotron_h_tiny", "lfm2_moe_tiny", "glm4_moe_lite_tiny"]
OTHER = np.random.default_rng(0).integers(256, size=75).tolist()
PLAIN = {"operators": "quantized"}


def open_runner(path, device="cpu", **options):
    return loading.open_runner(Folder.open(path), device, 1, options)


def alone(runner, tokens):
    SingleSequence(runner, len(tokens), len(tokens)).read(tokens, len(tokens))
    return runner.logits.read().astype(np.float32)


@pytest.fixture(scope="module")
def export_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("runners")

    def folder(case):
        if not (root / case).exists():
            export(saved.write_checkpoint(root / f"{case}.checkpoint", case), root / case, float_type="f32")
        return root / case

    return folder


@pytest.fixture
def folder(export_of, case):
    return export_of(case)


def assert_mixes(runner, folder, limit):
    stored = saved.Saved.read(folder.name)
    first, other, *rest = Mixer(runner, [stored.tokens, OTHER, stored.tokens]).run()
    errors = np.concatenate([row_errors(each, stored.logits, saved.COLUMNS) for each in (first, *rest)])
    assert errors.max() < limit, f"against transformers: {errors.max():.1e}"
    errors = row_errors(other, alone(open_runner(folder, **PLAIN), OTHER))
    # A GPU's rounding can change a random token's choice of experts.
    assert (errors.max() if limit == tiny.TOLERANCE else np.median(errors)) < limit, errors


@pytest.mark.parametrize("case", [case for case in cases.CONFIGS if case.endswith("_tiny")])
def test_every_family_is_packed_and_mixes(folder):
    runner = open_runner(folder)
    assert runner.layout.is_packed and not nodes_elsewhere(runner.session)
    assert_mixes(runner, folder, tiny.TOLERANCE)


@pytest.mark.targets("cuda-ep", "mock-ep")
@pytest.mark.parametrize("case", KINDS)
def test_padded_steps_mix(target, folder):
    runner = open_runner(folder, target.kind)
    assert runner.layout.is_packed and runner.runs_ahead, runner.places
    assert_mixes(runner, folder, ON_GPU)


@pytest.mark.parametrize("case", KINDS)
def test_the_plain_runner_mixes(folder):
    runner = open_runner(folder, **PLAIN)
    assert not runner.layout.is_packed and [each.block_bytes for each in runner.layout.caches] == [0]
    assert_mixes(runner, folder, tiny.TOLERANCE)


@pytest.mark.targets("xpu-ep", "emulator-ep")
def test_an_intel_gpu_leaves_the_paged_nodes_to_the_cpu(target, exported):
    runner = open_runner(exported, target.kind)
    assert runner.layout.is_packed and runner.place == HOST, runner.places
    assert runner.session.get_providers()[0] == target.device().ep_name, runner.session.get_providers()
    sequence, expected = SingleSequence(runner, 3, 1), all_logits(exported, tiny.TOKENS[:4])[-1]
    sequence.read(tiny.TOKENS[:3])
    sequence.read(tiny.TOKENS[3:4])
    found = runner.logits.read()[0]
    assert np.linalg.norm(found - expected) < ON_GPU * np.linalg.norm(expected), (found, expected)


def test_a_folder_of_format_1_is_packed():
    runner = open_runner(tiny.FORMAT_1)
    assert runner.layout.is_packed
    np.testing.assert_allclose(alone(runner, tiny.TOKENS), all_logits(tiny.FORMAT_1, tiny.TOKENS), atol=1e-3)


def test_each_window_has_a_pool(windowed):
    folder, runner = Folder.open(windowed), open_runner(windowed)
    layer = 2 * folder.kv_heads * runner.layout.block_size * folder.head_size * 4
    window = onnx.helper.get_node_attr_value(Links(onnx.load(folder.graph).graph).attentions[0], "local_window_size")
    assert runner.layout.caches == ((None, layer), (window, layer)) and runner.layout.state_bytes is None
    tokens = OTHER * 9  # The tables get wider.
    expected = all_logits(windowed, tokens)
    for each in Mixer(runner, [tokens, tokens[:200]]).run():
        assert row_errors(each, expected).max() < tiny.TOLERANCE


@on_providers
def test_a_pool_that_cannot_grow_stays_usable(target, exported):
    sequence = SingleSequence(runner := open_runner(exported, target.kind), 8, 1)
    sequence.read(tiny.TOKENS[:8])
    assert not runner.grow(0, 2**40), "no machine has that"
    kind = storage._OnDevice if target.on_gpu else storage._OnHost
    failures, resize = iter([False, False, True]), kind.resize

    def failing(memory, size):
        if next(failures, False):
            raise OutOfMemoryError
        resize(memory, size)

    with mock.patch.object(kind, "resize", failing):
        assert not runner.grow(0, 1000), "the third tensor failed"
    sequence.read(tiny.TOKENS[8:])
    found, expected = runner.logits.read()[0], all_logits(exported, tiny.TOKENS)[-1]
    assert np.linalg.norm(found - expected) < ON_GPU * np.linalg.norm(expected), (found, expected)


def test_untouched_blocks_cost_no_memory(exported):
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * 4096

    runner = open_runner(exported)
    blocks, before = 2**28 // runner.layout.caches[0].block_bytes, resident()
    assert runner.grow(0, blocks) and runner.grow(0, 2 * blocks)
    assert resident() - before < 2**22


@pytest.mark.parametrize("options", [{}, PLAIN])
def test_a_runner_is_freed_without_the_garbage_collector(exported, options):
    alone(runner := open_runner(exported, **options), tiny.TOKENS)
    session = weakref.ref(runner.session)
    del runner
    assert session() is None


def test_a_step_past_the_allocated_sizes_is_refused(exported):
    SingleSequence(runner := open_runner(exported), 4, 1)
    with pytest.raises(ValueError, match="exceeds"):
        runner.prepare([Part([1] * 5, 0, 1, [array("i", [0])], NONE, NONE)])


def test_padding_is_little_and_keeps_its_promises():
    chance = random.Random(0)
    for _ in range(5000):
        most = Sizes(chance.randint(1, 600), chance.randint(1, 300), chance.randint(1, 300))
        sequences = chance.randint(1, min(most.tokens, most.sequences))
        tokens = chance.choice([sequences, min(sequences + 1, most.tokens), chance.randint(sequences, most.tokens)])
        step = Sizes(tokens, sequences, chance.randint(1, min(most.rows, tokens)))
        found = padded(step, most)
        assert all(least <= size <= limit for least, size, limit in zip(step, found, most, strict=True))
        assert (found.tokens == found.sequences) == (tokens == sequences)
        assert tokens != sequences or found.tokens <= (tokens if tokens <= 16 else 1.125 * tokens)


@pytest.mark.parametrize("change", ["declined", "mixing", "option"])
def test_a_fallback_says_why_and_loads_once(exported, tmp_path, caplog, change):
    shutil.copytree(exported, path := tmp_path / "copy")
    model = onnx.load(path / GRAPH_FILE)
    attention = Links(model.graph).attentions[0]
    if change == "declined":
        attention.attribute.append(onnx.helper.make_attribute("q_norm_epsilon", -1.0))
    elif change == "mixing":
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(1), "axis"))
        sums = onnx.helper.make_node("CumSum", ["attended", "axis"], attention.output[:1], "sums")
        model.graph.node.insert(list(model.graph.node).index(attention) + 1, sums)
        attention.output[0] = "attended"
    onnx.save(model, path / GRAPH_FILE)
    with caplog.at_level(logging.INFO), mock.patch.object(loading, "_open", wraps=loading._open) as opened:
        runner = open_runner(path, **(PLAIN if change == "option" else {}))
    assert not runner.layout.is_packed and opened.call_count == 1
    reasons = {"declined": "NibblePagedAttention", "mixing": "CumSum node 'sums'", "option": "operators"}
    assert reasons[change] in caplog.text
    np.testing.assert_allclose(alone(runner, tiny.TOKENS), all_logits(path, tiny.TOKENS), atol=1e-3)
