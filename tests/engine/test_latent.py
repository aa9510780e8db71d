"""Latent attention's keys and values are one buffer, but only where that changes no result."""

import numpy as np
import onnx
import pytest

from nibble_models.export import export
from nibble_models.folder import Folder
from onnxruntime_ep_nibble.engine.latent import is_latent
from onnxruntime_ep_nibble.engine.links import COSINES, VALUE, Links
from onnxruntime_ep_nibble.inspection.model import Model
from tests.decoder.net import on_providers
from tests.models import saved

from .test_runners import open_runner


@pytest.fixture(scope="module")
def latent(tmp_path_factory):
    root = tmp_path_factory.mktemp("latent")
    export(saved.write_checkpoint(root / "checkpoint", "glm4_moe_lite_tiny"), root / "out", float_type="f32")
    return root / "out"


@on_providers
def test_a_block_holds_each_vector_once(target, latent):
    layout, folder = open_runner(latent, target.kind).layout, Folder.open(latent)
    per_token = folder.layers * folder.head_size * 4
    assert layout.caches == ((None, layout.block_size * per_token),), layout
    assert Model(str(latent)).cache_bytes_per_token() == per_token, per_token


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
    links = Links(graph)
    assert [is_latent(node, links) for node in links.attentions] == [False, True]
