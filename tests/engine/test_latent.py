"""Latent attention's keys and values are one buffer, but only where that changes no result."""

import numpy as np
import onnx
import pytest
from onnxruntime_ep_nibble.engine.sharing import mark_sharing

import onnxruntime_ep_nibble as nibble
from nibble_models.export import export
from nibble_models.folder import Folder
from onnxruntime_ep_nibble.engine.links import COSINES, VALUE, Links
from onnxruntime_ep_nibble.inspection.model import Model
from tests.decoder.net import on_providers
from tests.models import saved

from .test_api import load
from .test_lifetime import EXACT, TOKENS, assert_near, small_steps

LAYERS = 2


@pytest.fixture(scope="module")
def latent(tmp_path_factory):
    root = tmp_path_factory.mktemp("latent")
    export(saved.write_checkpoint(root / "checkpoint", "glm4_moe_lite_tiny"), root / "out", float_type="f32")
    return root / "out"


@on_providers
def test_one_buffer_on_nibble_gives_the_answer_of_two_on_onnx_runtime(target, latent):
    ours, theirs = load(latent, target), nibble.load(latent, "cpu", operators="quantized", accuracy_level=0)
    with small_steps():  # The caches grow on the way.
        assert_near(*(model.generate([TOKENS[:20]], **EXACT)[0] for model in (ours, theirs)))
    slots = [model._engine._idle.slot for model in (ours, theirs)]
    assert [len(slot.caches) for slot in slots] == [LAYERS, 2 * LAYERS], slots
    assert ours._engine.cache_bytes() == slots[0].capacity * Model(str(latent)).cache_bytes_per_token()


@pytest.mark.parametrize("change", ["other values", "channels read", "output read", "too few dropped"])
def test_a_graph_that_could_tell_keeps_two_buffers(latent, change):
    folder = Folder.open(latent)
    graph = onnx.load(folder.graph).graph
    links = Links(graph)
    attention = links.attentions[0]
    split = links.only_reader(links.only_reader(attention.output[0]).output[0])
    if change == "other values":
        graph.node.insert(0, onnx.helper.make_node("Neg", [attention.input[VALUE]], ["values"]))
        attention.input[VALUE] = "values"
    elif change == "too few dropped":
        sizes = np.array(links.integers(split.input[1])) + np.array([-1, 1])
        assert sizes[0] == 2 * links.table_width(attention.input[COSINES]) - 1
        graph.initializer.append(onnx.numpy_helper.from_array(sizes, "sizes"))
        split.input[1] = "sizes"
    else:
        read = (split if change == "channels read" else attention).output[0]
        graph.output.add(name=read)
    shared = [names.past for names in mark_sharing(graph, folder).states if names.same_as]
    assert shared == ["past_key_values.1.value"]
