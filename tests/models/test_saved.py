"""Each family, from a checkpoint as transformers saves it, against transformers' stored logits."""

import re
from functools import partial
from itertools import accumulate

import numpy as np
import onnx
import pytest

import onnxruntime_ep_nibble as nibble
from nibble_models.errors import ModelError
from nibble_models.export import export
from nibble_models.folder import GRAPH_FILE, WEIGHTS_FILE, Folder
from nibble_models.placement import nodes_elsewhere
from onnxruntime_ep_nibble.nodes.reference import worst_row_error

from . import cases, families, saved, tiny
from .running import Steps, export_f32, plain_session
from .saved import COLUMNS, PIECES
from .test_16_bits import TOLERANCES
from .test_imports import AWQ, GPTQ, packed

pytestmark = pytest.mark.usefixtures("float_activations")
ON_GPU = 1e-2  # A GPU multiplies f32 with a 10-bit mantissa.


@pytest.fixture(scope="module", params=cases.CONFIGS)
def exports(request, tmp_path_factory):
    """A folder, named for its case, with the exports `f32`, `4-bit` and `default`."""
    root = tmp_path_factory.mktemp("saved") / request.param
    checkpoint = saved.write_checkpoint(root / "checkpoint", request.param)
    export(checkpoint, root / "f32", float_type="f32")
    export(checkpoint, root / "4-bit", bits=4)
    export(checkpoint, root / "default")
    return root


def parts(folder):
    tokens = saved.Saved.read(folder.parent.name).tokens
    return [tokens[end - size : end] for size, end in zip(PIECES, accumulate(PIECES), strict=True)]


def assert_matches(logits, case, limit=tiny.TOLERANCE):
    """They are the last rows, if not all."""
    error = worst_row_error(logits[:, COLUMNS].astype(np.float32), saved.Saved.read(case).logits[-len(logits) :])
    assert error < limit, f"row error {error:.1e}"


def stock_cpu_lacks_its_activation(folder):
    nodes = onnx.load(folder / GRAPH_FILE, load_external_data=False).graph.node
    return any(attribute.s in (b"geglu", b"relu2") for node in nodes for attribute in node.attribute)


def without_the_engine(folder):
    """On ONNX Runtime's own kernels. Where it has none for the experts, Nibble takes the quantized nodes alone."""
    if stock_cpu_lacks_its_activation(folder):
        with pytest.raises(Exception, match="Unsupported MoE activation type"):
            plain_session(folder / GRAPH_FILE)
        session = nibble.session(folder / GRAPH_FILE, "cpu", operators="quantized")
    else:
        session = plain_session(folder / GRAPH_FILE)
    pasts = session.get_inputs()[2:]
    shapes = [[1, *(size if isinstance(size, int) else 0 for size in past.shape[1:])] for past in pasts]
    state = [np.zeros(shape, "f2" if "16" in past.type else "f4") for past, shape in zip(pasts, shapes, strict=True)]
    found = []
    for part, length in zip(parts(folder), accumulate(PIECES), strict=True):
        inputs = {"input_ids": np.array([part]), "attention_mask": np.ones((1, length), np.int64)}
        logits, *state = session.run(None, inputs | {past.name: x for past, x in zip(pasts, state, strict=True)})
        found.extend(logits[0])
    return np.array(found)


def whole_on(target, folder):
    config = {"session.record_ep_graph_assignment_info": "1"}
    steps = Steps(Folder.open(folder), lambda model: target.session(model, config=config, fallback=True))
    assert not (left := nodes_elsewhere(steps.runner.session)), f"left to ONNX Runtime: {left}"
    return np.concatenate([steps.feed(part, rows=len(part)) for part in parts(folder)])


def test_onnx_runtime_matches_transformers(exports):
    assert_matches(without_the_engine(exports / "f32"), exports.name)
    assert_matches(without_the_engine(exports / "default"), exports.name, TOLERANCES["f16"])


@pytest.mark.targets("cpu-ep", "cuda-ep", "mock-ep")
def test_nibble_runs_all_of_it_and_matches_transformers(exports, target):
    assert_matches(whole_on(target, exports / "f32"), exports.name, ON_GPU if target.on_gpu else tiny.TOLERANCE)
    assert_matches(whole_on(target, exports / "4-bit"), exports.name, TOLERANCES["f16"])
    # The mock has run the default recipe in f32. In f16, rounding puts one row of qwen3_5_moe_tiny past the limit.
    if target.backend != "mock":
        assert_matches(whole_on(target, exports / "default"), exports.name, TOLERANCES["f16"])


def test_onnxruntime_genai_matches_transformers(exports):
    genai = pytest.importorskip("onnxruntime_genai")
    if stock_cpu_lacks_its_activation(exports / "f32"):
        pytest.skip("ONNX Runtime's CPU provider has no kernel for these experts")
    model = genai.Model(str(exports / "f32"))
    generator = genai.Generator(model, genai.GeneratorParams(model))
    for piece in parts(exports / "f32"):
        generator.append_tokens(piece)
    assert_matches(generator.get_logits()[0], exports.name)


@pytest.mark.parametrize("case", [case for case in cases.CONFIGS if case.endswith("_tiny")])
def test_nibble_runs_all_of_it_in_bf16(tmp_path, case):
    export(saved.write_checkpoint(tmp_path / "checkpoint", case), tmp_path / "out", float_type="bf16")
    steps, stored = Steps(Folder.open(tmp_path / "out"), partial(nibble.session, device="cpu")), saved.Saved.read(case)
    assert not nodes_elsewhere(steps.runner.session)
    found = steps.feed(stored.tokens[:32], rows=32)[:, COLUMNS]
    # So few bits do change some choices of experts.
    errors = [worst_row_error(row[None], expected[None]) for row, expected in zip(found, stored.logits, strict=False)]
    assert np.median(errors) < TOLERANCES["bf16"] / 2


@pytest.mark.parametrize("case", ["qwen3_5_moe_real", "gemma4_real"])
def test_the_text_only_form_gives_the_same_weights(tmp_path, case):
    stored = saved.Saved.read(case)
    weights = {name.replace("language_model.", ""): x for name, x in stored.tensors().items() if "vis" not in name}
    assert len(weights) < len(stored.shapes)
    export(tiny.write_checkpoint(tmp_path / "text", weights, stored.config["text_config"]), tmp_path / "one")
    export(saved.write_checkpoint(tmp_path / "whole", case), tmp_path / "other")
    assert (tmp_path / "one" / WEIGHTS_FILE).read_bytes() == (tmp_path / "other" / WEIGHTS_FILE).read_bytes()


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("qwen3_5_moe_tiny", "model.layers.0.linear_attn.conv1d.bias"),
        ("qwen3_next_tiny", "model.visual.merger.norm.weight"),  # It has no vision.
        ("gemma4_tiny", "model.layers.1.self_attn.v_norm.weight"),
        ("deepseek_v3_tiny", "model.layers.2.input_layernorm.weight"),  # A layer that is not for prediction.
    ],
)
def test_any_other_tensor_is_an_error(tmp_path, case, name):
    weights = saved.Saved.read(case).tensors() | {name: np.ones(4, np.float32)}
    with pytest.raises(ModelError, match=f"would drop .*{name}"):
        export(saved.write_checkpoint(tmp_path / "checkpoint", case, weights), tmp_path / "out")


@pytest.mark.parametrize("layout", ["v2", "awq"])
@pytest.mark.parametrize("case", ["qwen3_next_tiny", "gemma4_real", "deepseek_v2_tiny", "granitemoehybrid_tiny"])
def test_quantized_matrices_are_reordered_as_floats_are(tmp_path, case, layout):
    """Their groups of 128 are wider than the runs of channels that Gemma's rotary moves."""
    floats, random, weights = saved.Saved.read(case).tensors(), np.random.default_rng(0), {}
    for name, tensor in list(floats.items()):
        is_chosen = re.search(r"model\.layers\.\d\.(self_attn|linear_attn|mamba|shared_mlp)\.", name)
        if not is_chosen or tensor.ndim != 2 or len(tensor) % 8:
            weights[name] = tensor
            continue
        codes = random.integers(1, 16, tensor.shape)
        codes[:, ::32] = 0  # So that rounding the same weights is exact.
        scales = random.choice([2.0**-6, -(2.0**-6), 2.0**-7], (len(codes), -(-codes.shape[1] // 128)))
        parts = codes, np.full(scales.shape, 8), scales.astype(np.float16)
        floats[name] = families.dequantized(*parts, 128)
        weights = packed(name.removesuffix(".weight"), layout, *parts, group_size=128) | weights  # Real biases stay.
    settings = (AWQ if layout == "awq" else GPTQ | {"checkpoint_format": "gptq_v2"}) | {"group_size": 128}
    export_f32(saved.write_checkpoint(tmp_path / "floats", case, floats), tmp_path / "one")
    export_f32(
        saved.write_checkpoint(tmp_path / "packed", case, weights, quantization_config=settings), tmp_path / "other"
    )
    found = [Steps(Folder.open(tmp_path / x), partial(nibble.session, device="cpu")) for x in ("one", "other")]
    assert worst_row_error(*(steps.feed(tiny.TOKENS, rows=12) for steps in found)) < tiny.TOLERANCE
