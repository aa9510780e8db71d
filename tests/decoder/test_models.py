"""Whole tiny decoders, exported and then run by the generation loop."""

import contextlib
import json
import re
from functools import partial

import numpy as np
import onnx
import pytest

from nibble_models.export import export
from nibble_models.folder import GENAI_FILE, GRAPH_FILE, Folder
from nibble_models.placement import nodes_elsewhere
from onnxruntime_ep_nibble._log import FATAL, VERBOSE, captured_log
from onnxruntime_ep_nibble.engine import loading
from onnxruntime_ep_nibble.engine.graph import LAST_POSITION, LENGTH, ROWS
from onnxruntime_ep_nibble.engine.memory import HOST
from onnxruntime_ep_nibble.engine.single import SingleSequence
from onnxruntime_ep_nibble.nodes.layers import F16, F32

from ..models import families, tiny
from ..models.running import Steps, all_logits
from ..ops.checks import ORT_ERRORS, assert_close
from .net import each_float, launches, on_providers

CONTEXT = 40
# Heads of 64. Every expert is chosen, so that rounding cannot change the choice.
_HEADS = {"head_dim": 64}
_COMMON = {"max_position_embeddings": CONTEXT, "num_experts_per_tok": tiny.EXPERTS}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": CONTEXT // 4}
CONFIGS = {
    "granitemoe": tiny.CONFIG | {"num_attention_heads": 2, "num_key_value_heads": 1},
    "gpt_oss": families.CONFIGS["gpt_oss_floats"] | _HEADS | {"rope_scaling": _YARN},
    "mixtral": families.CONFIGS["mixtral_options"] | {"head_dim": 128},
    "qwen3_moe": families.CONFIGS["qwen3_moe"] | _HEADS,
}
TOKENS = np.random.default_rng(0).integers(tiny.VOCAB, size=CONTEXT).tolist()
# On the relative error of a row of logits. A GPU multiplies f32 with f16's mantissa, and bf16's is 3 bits shorter.
LIMITS = {"float32": 1e-2, "float16": 1e-2, "bfloat16": 8e-2}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """A folder with an export for each of `CONFIGS`. Tests must not change them."""
    root = tmp_path_factory.mktemp("decoders")
    for name, config in CONFIGS.items():
        weights = tiny.tensors() if name == "granitemoe" else families.tensors_of(config)
        export(
            tiny.write_checkpoint(root / f"{name}.checkpoint", weights, config | _COMMON), root / name, float_type="f32"
        )
    return root


@contextlib.contextmanager
def editing(path):
    model = onnx.load(path)
    yield model.graph
    onnx.save(model, path)


def folder_in(dtype, checkpoint, destination):
    export(checkpoint, destination, float_type={"float16": "f16", "bfloat16": "bf16", "float32": "f32"}[dtype.name])
    return Folder.open(destination)


def open_decoder(target, folder, log_level=FATAL, **options):
    config = {"session.record_ep_graph_assignment_info": "1"}
    options = {"integers": "device" if folder.shares_cache else "checked"} | {key: str(x) for key, x in options.items()}
    opened = partial(target.session, options=options, config=config, log_level=log_level, fallback=True)
    decoder = Steps(folder, opened)
    return decoder, dict(nodes_elsewhere(decoder.runner.session))


def assert_steps_match(decoder, expected, dtype):
    """Runs of many tokens and of one, past every window, while the caches grow."""
    pieces = [6, *[1] * 12, 7, *[1] * 9]
    found = [decoder.feed(TOKENS[decoder.length :][:piece]) for piece in pieces]
    assert_close(np.array(found), expected[np.cumsum(pieces) - 1], LIMITS[dtype.name], "step by step")


@on_providers
@each_float
@pytest.mark.parametrize("family", CONFIGS)
def test_steps_give_the_logits_of_one_prefill_and_of_the_cpu(target, exports, tmp_path, family, dtype):
    folder = folder_in(dtype, exports / f"{family}.checkpoint", tmp_path / "copy")
    whole, _ = open_decoder(target, folder)
    prefill = whole.feed(TOKENS, len(TOKENS))
    assert_close(prefill, all_logits(exports / family, TOKENS), LIMITS[dtype.name], "one prefill")
    decoder, elsewhere = open_decoder(target, folder)
    assert not elsewhere, elsewhere
    assert_steps_match(decoder, prefill, dtype)


@on_providers
@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
@pytest.mark.parametrize(
    "options", [{"replay": 0}, {"fusion": 0}, {"replay": 0, "fusion": 0}, {"operators": "quantized"}], ids=str
)
def test_the_options_keep_the_logits(target, exports, family, options):
    decoder, elsewhere = open_decoder(target, Folder.open(exports / family), **options)
    on_host = decoder.runner.places["past_key_values.0.key"] == HOST
    assert bool(elsewhere) == ("operators" in options), elsewhere
    assert on_host == (bool(elsewhere) or not target.on_gpu), decoder.runner.places
    assert_steps_match(decoder, all_logits(exports / family, TOKENS), F32)


@on_providers
@pytest.mark.parametrize("form", ["shared", "separate", "sliding"])
def test_the_forms_of_a_genai_folder(target, exports, tmp_path, form):
    """Its graph gives every position's logits. Its caches may be made anew each step, or hold only a window."""
    path = folder_in(F16, exports / "gpt_oss.checkpoint", tmp_path / "copy").path
    config = json.loads((path / GENAI_FILE).read_text())
    config["search"]["past_present_share_buffer"] = form != "separate"
    if form == "sliding":
        window = {"window_size": CONFIGS["gpt_oss"]["sliding_window"], "layers": [0]}
        config["model"]["decoder"]["sliding_window"] = window | {"slide_key_value_cache": False, "slide_inputs": False}
        with editing(path / GRAPH_FILE) as graph:
            attention = next(node for node in graph.node if node.op_type == "GroupQueryAttention")
            attention.attribute.append(onnx.helper.make_attribute("sliding_window_cache", 1))
    (path / GENAI_FILE).write_text(json.dumps(config))
    decoder, elsewhere = open_decoder(target, Folder.open(path))
    expected = all_logits(exports / "gpt_oss", TOKENS)
    assert not elsewhere, elsewhere
    assert_steps_match(decoder, expected, F16)


@on_providers
@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
def test_decode_steps_keep_their_plan_before_and_after_the_cache_grows(target, exports, family):
    with captured_log() as log:
        runner = loading.open_runner(Folder.open(exports / family), target.kind, 2, {}, VERBOSE)
        runner.options.log_severity_level = VERBOSE
        sequence = SingleSequence(runner, 1, 1)
        for token in TOKENS:
            sequence.read([token])
            if sequence.length == CONTEXT // 2:
                runner.grow(0, 100)
    ways = [how for _, how in launches(log.text)]
    assert len(ways) == CONTEXT, f"a step must be one region: {ways}"
    assert set(ways[7:17] + ways[-10:]) == {"replayed" if target.on_gpu else "direct"}, ways
    plans = re.findall(r"plan=(\w+)", log.text)
    assert set(plans[7:17] + plans[-10:]) == {"kept"}, plans


@on_providers
def test_a_context_past_the_rotary_tables_is_an_error(target, exports):
    decoder, _ = open_decoder(target, Folder.open(exports / "granitemoe"), integers="checked")
    decoder.feed(TOKENS)
    with pytest.raises(ORT_ERRORS, match=rf"GroupQueryAttention.*\b{CONTEXT}\b"):
        decoder.feed([1])


@pytest.mark.targets("cuda-ep", "mock-ep")
@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
def test_integers_that_stay_on_the_device_cannot_lead_a_kernel_astray(target, exports, family):
    decoder, _ = open_decoder(target, Folder.open(exports / family))
    expected = decoder.feed(TOKENS[:9])
    state = decoder.runner._states[0]
    for wrong in (-(2**31), -1, 12, CONTEXT, 2**31 - 1):
        for name, shape in {"input_ids": [1, 1], LAST_POSITION: [1], LENGTH: [], ROWS: [1]}.items():
            state.binding.bind_cpu_input(name, np.full(shape, wrong, np.int32))
        state.run()
    decoder.length = 0
    assert (decoder.feed(TOKENS[:9]) == expected).all(), "the same prompt must give the same bits"
