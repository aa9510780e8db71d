"""Whole tiny decoders, exported and then run by the generation loop."""

import contextlib
import json
import re
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from nibble_models import generate
from nibble_models.errors import ModelError
from nibble_models.export import export
from nibble_models.folder import GENAI_FILE, GRAPH_FILE, LAST_LOGITS_GRAPH_FILE, Folder
from nibble_models.generate import Decoder
from nibble_models.memory import Place
from nibble_models.placement import nodes_elsewhere
from onnxruntime_ep_nibble._log import FATAL, VERBOSE, captured_log
from onnxruntime_ep_nibble.bench import decoder as benchmark
from onnxruntime_ep_nibble.bench import decoder_steps
from onnxruntime_ep_nibble.nodes.graph import onnx_type
from onnxruntime_ep_nibble.nodes.layers import F16, F32

from ..memory import held_bytes
from ..models import families, tiny
from ..models.running import all_logits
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
        export(tiny.write_checkpoint(root / f"{name}.checkpoint", weights, config | _COMMON), root / name)
    return root


@contextlib.contextmanager
def editing(path):
    model = onnx.load(path)
    yield model.graph
    onnx.save(model, path)


def copy_in(dtype, source, destination):
    """An export whose f32 tensors are all of `dtype`."""
    shutil.copytree(source, destination)
    for file in (GRAPH_FILE, LAST_LOGITS_GRAPH_FILE):
        with editing(destination / file) as graph:
            for tensor in graph.initializer:
                if tensor.data_type == TensorProto.FLOAT:
                    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(dtype), tensor.name))
            for kind in (value.type.tensor_type for value in [*graph.input, *graph.output]):
                kind.elem_type = onnx_type(dtype) if kind.elem_type == TensorProto.FLOAT else kind.elem_type
            for cast in (node for node in graph.node if node.op_type == "Cast"):
                cast.attribute[0].i = (
                    onnx_type(dtype) if cast.attribute[0].i == TensorProto.FLOAT else cast.attribute[0].i
                )
    return Folder.open(destination)


def open_decoder(target, folder, log_level=FATAL, **options):
    config, options = {"session.record_ep_graph_assignment_info": "1"}, {key: str(x) for key, x in options.items()}
    session = target.session(folder.graph, options, config=config, log_level=log_level, fallback=True)
    return Decoder(session, folder), dict(nodes_elsewhere(session))


def assert_steps_match(decoder, expected, dtype):
    """Runs of many tokens and of one, past every window, while the caches grow three times."""
    pieces = [6, *[1] * 12, 7, *[1] * 9]
    with mock.patch.object(generate, "_SPARE_POSITIONS", 2):
        found = [decoder.feed(TOKENS[decoder.length : decoder.length + piece]) for piece in pieces]
    assert decoder.capacity == CONTEXT, decoder.capacity
    assert_close(np.array(found), expected[np.cumsum(pieces) - 1], LIMITS[dtype.name], "step by step")


@on_providers
@each_float
@pytest.mark.parametrize("family", CONFIGS)
def test_steps_give_the_logits_of_one_prefill_and_of_the_cpu(target, exports, tmp_path, family, dtype):
    folder = copy_in(dtype, exports / family, tmp_path / "copy")
    whole, _ = open_decoder(target, replace(folder, graph=folder.whole_graph))
    prefill = whole.feed_each(TOKENS)
    assert_close(prefill, all_logits(exports / family, TOKENS), LIMITS[dtype.name], "one prefill")
    decoder, elsewhere = open_decoder(target, folder)
    assert not elsewhere, elsewhere
    held = {name: place for name, place in decoder.places.items() if name not in folder.token_inputs.values()}
    assert set(held.values()) == {Place("cuda", 0) if target.on_gpu else Place()}, held
    assert_steps_match(decoder, prefill, dtype)


@on_providers
@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
@pytest.mark.parametrize(
    "options", [{"replay": 0}, {"fusion": 0}, {"replay": 0, "fusion": 0}, {"operators": "quantized"}], ids=str
)
def test_the_options_keep_the_logits(target, exports, family, options):
    decoder, elsewhere = open_decoder(target, Folder.open(exports / family), **options)
    on_host = decoder.places["past_key_values.0.key"] == Place()
    assert bool(elsewhere) == ("operators" in options), elsewhere
    assert on_host == (bool(elsewhere) or not target.on_gpu), decoder.places
    assert_steps_match(decoder, all_logits(exports / family, TOKENS), F32)


@on_providers
@pytest.mark.parametrize("form", ["shared", "separate", "sliding"])
def test_the_forms_of_a_genai_folder(target, exports, tmp_path, form):
    """Its graph gives every position's logits. Its caches may be made anew each step, or hold only a window."""
    path = copy_in(F16, exports / "gpt_oss", tmp_path / "copy").path
    config = json.loads((path / GENAI_FILE).read_text())
    config["search"]["past_present_share_buffer"] = form != "separate"
    if form == "sliding":
        window = {"window_size": CONFIGS["gpt_oss"]["sliding_window"], "layers": [0]}
        config["model"]["decoder"]["sliding_window"] = window | {"slide_key_value_cache": False, "slide_inputs": False}
        with editing(path / GRAPH_FILE) as graph:
            attention = next(node for node in graph.node if node.op_type == "GroupQueryAttention")
            attention.attribute.append(onnx.helper.make_attribute("sliding_window_cache", 1))
    (path / GENAI_FILE).write_text(json.dumps(config))
    decoder, elsewhere = open_decoder(target, replace(Folder.open(path), graph=path / GRAPH_FILE))
    expected = all_logits(exports / "gpt_oss", TOKENS)
    assert not elsewhere, elsewhere
    assert_steps_match(decoder, expected, F16)
    assert_close(decoder.feed(decoder.resume(TOKENS[:9]))[None], expected[8:9], LIMITS["float16"], "after going back")


@on_providers
@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
def test_decode_steps_keep_their_plan_before_and_after_the_cache_grows(target, exports, family):
    with captured_log() as log, mock.patch.object(generate, "_SPARE_POSITIONS", CONTEXT // 2 - 4):
        decoder, _ = open_decoder(target, Folder.open(exports / family), VERBOSE)
        for tokens in [TOKENS[:4], *([token] for token in TOKENS[4:])]:
            decoder.feed(tokens)
        del decoder
    ways = [how for _, how in launches(log.text)]
    assert len(ways) == CONTEXT - 3, f"a step must be one region: {ways}"
    assert set(ways[7:17] + ways[-10:]) == {"replayed" if target.on_gpu else "direct"}, ways
    plans = re.findall(r"plan=(\w+)", log.text)
    assert set(plans[7:17] + plans[-10:]) == {"kept"}, plans


@on_providers
def test_a_context_past_the_limit_is_an_error(target, exports):
    folder = Folder.open(exports / "granitemoe")
    decoder, _ = open_decoder(target, folder)
    decoder.feed(TOKENS)
    with pytest.raises(ModelError, match=f"{CONTEXT + 1} tokens do not fit the model's context of {CONTEXT}"):
        decoder.feed([1])
    # A folder that promises more than its rotary tables hold.
    decoder, _ = open_decoder(target, replace(folder, context_length=2 * CONTEXT))
    decoder.feed(TOKENS)
    with pytest.raises(ORT_ERRORS, match=rf"GroupQueryAttention.*\b{CONTEXT}\b"):
        decoder.feed([1])


@on_providers
def test_a_token_outside_the_vocabulary_is_an_error_and_the_sequence_goes_on(target, exports):
    decoder, _ = open_decoder(target, Folder.open(exports / "granitemoe"))
    for token in TOKENS[:6]:
        decoder.feed([token])
    with pytest.raises(ModelError, match=rf"token {tiny.VOCAB} is outside"):
        decoder.feed([tiny.VOCAB])
    expected = all_logits(exports / "granitemoe", TOKENS[:7])[-1:]
    assert_close(decoder.feed(TOKENS[6:7])[None], expected, LIMITS["float32"])


@pytest.mark.targets("cuda-ep", "mock-ep")
@pytest.mark.alone
def test_device_memory_is_flat(target, exports, tmp_path):
    """In the generation loop, and as the benchmark reports it."""
    decoder, _ = open_decoder(target, Folder.open(exports / "granitemoe"))
    marks = []
    for _ in range(4):
        decoder.feed(decoder.resume(TOKENS[:3]))
        for token in TOKENS[3:]:
            decoder.feed([token])
        marks.append(held_bytes(target))
    assert len(set(marks[1:])) == 1, marks
    del decoder

    plan = benchmark.write_plan(tmp_path, tiny=True, decode_steps=300)
    with mock.patch.object(decoder_steps, "device_bytes", lambda: held_bytes(target)):
        _, placement, memory, *_ = decoder_steps.measure(plan, benchmark.CONTENDERS["nibble"], {})
    assert not placement["cpu_nodes"] and memory["growth_bytes"] == 0, (placement, memory)
    assert target.backend != "mock" or memory["decoding_bytes"] > memory["loaded_bytes"] > 0, memory
