"""Models that a GPU is too small for."""

import os
from unittest import mock

from tokenizers import Tokenizer, pre_tokenizers

from nibble_models import builder, graph
from nibble_models.recipes import Choice
from onnxruntime_ep_nibble.bench.random_export import write_random_export
from onnxruntime_ep_nibble.bench.shapes import TINY

CONTEXT = 256
MARGIN = 5_000_000  # So much above the least cap, a GPU has a full step and some of the experts.
# Nearly all of their 14 MB is experts, and a token takes little work.
_MANY_EXPERTS = TINY | {"max_position_embeddings": CONTEXT, "num_experts_per_tok": 2}
FAMILIES = {
    "window": {"model_type": "gpt_oss", "num_local_experts": 256, "intermediate_size": 256, "sliding_window": 32},
    "recurrent": {"model_type": "qwen3_5_moe_text", "num_experts": 256, "moe_intermediate_size": 256, "head_dim": 64},
}


def write_many_experts(family, folder):
    write_random_export(_MANY_EXPERTS | FAMILIES[family], folder, Choice(bits=4))
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(f"{folder}/tokenizer.json")
    return folder


def write_hollow(settings, folder, choice):
    """A model of a real size, whose weights are a hole in their file. It has no checksum."""

    def extend(self):
        os.ftruncate(self._file.fileno(), self._end)

    with (
        mock.patch.multiple(graph.Graph, write_deferred=extend, _write=lambda *_: 0.0),
        mock.patch.object(graph, "seal"),
        mock.patch.object(builder, "checksum"),
    ):
        write_random_export(settings, folder, choice)
    return folder
