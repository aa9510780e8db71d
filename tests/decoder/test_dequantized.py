"""A decoder whose `MatMulNBits` are written as `DequantizeLinear` and `MatMul` runs just as it did."""

import re

import pytest

from nibble_models.folder import GRAPH_FILE, Folder
from nibble_models.recipes import Choice
from onnxruntime_ep_nibble._log import VERBOSE, captured_log
from onnxruntime_ep_nibble.bench.random_export import write_random_export
from onnxruntime_ep_nibble.bench.shapes import SHAPES, TINY

from ..ops.dequantized import as_dequantized
from .net import on_providers
from .test_models import editing, open_decoder

SMALL = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "top_k_experts": 2}


def fusions_and_logits(target, path):
    with captured_log() as log:
        decoder, elsewhere = open_decoder(target, Folder.open(path), VERBOSE)
        logits = [decoder.feed(tokens).tobytes() for tokens in ([5, 6, 7], [8])]
        del decoder
    assert not elsewhere, elsewhere
    # Only the rewritten model has an `Add` for each bias.
    return sorted(re.findall(r"fused \w+ node '(.*?)(?<!MatMulNBits/Add)' into", log.text)), logits


@on_providers
@pytest.mark.parametrize(("shape", "transposes"), [("gpt-oss-20b", False), ("qwen3.5-35b-a3b", True)])
def test_the_fusions_and_the_bits_are_the_same(target, tmp_path, shape, transposes):
    write_random_export(SHAPES[shape] | TINY | SMALL, tmp_path, Choice())
    fusions, logits = fusions_and_logits(target, tmp_path)
    with editing(tmp_path / GRAPH_FILE) as graph:
        as_dequantized(graph, transposes=transposes)
    found = fusions_and_logits(target, tmp_path)
    assert fusions and found[0] == fusions, set(found[0]) ^ set(fusions)
    assert found[1] == logits, "the logits differ"
