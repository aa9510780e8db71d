"""Each family, from a checkpoint as transformers saves it, against transformers' stored logits."""

from itertools import accumulate

import numpy as np
import onnx
import pytest

import onnxruntime_ep_nibble as nibble
from nibble_models.export import export
from nibble_models.folder import GRAPH_FILE, Folder
from nibble_models.placement import nodes_elsewhere
from onnxruntime_ep_nibble.nodes.reference import worst_row_error

from . import cases, saved, tiny
from .running import Steps, plain_session
from .saved import COLUMNS, PIECES
from .test_16_bits import TOLERANCES

pytestmark = pytest.mark.usefixtures("float_activations")
ON_GPU = 1e-2  # A GPU multiplies f32 with a 10-bit mantissa.


@pytest.fixture(scope="module", params=cases.CONFIGS)
def exports(request, tmp_path_factory):
    """A folder, named for its case, with the exports `f32` and `default`."""
    root = tmp_path_factory.mktemp("saved") / request.param
    checkpoint = saved.write_checkpoint(root / "checkpoint", request.param)
    export(checkpoint, root / "f32", float_type="f32")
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
