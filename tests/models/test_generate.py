import dataclasses

import numpy as np
import pytest

from nibble_models.errors import ModelError
from nibble_models.folder import LAST_LOGITS_GRAPH_FILE, Folder
from nibble_models.generate import Decoder, generate
from nibble_models.sampling import Sampler
from onnxruntime_ep_nibble.nodes.reference import worst_row_error

from . import tiny
from .running import all_logits, plain_session


def decoder_of(exported, **changes):
    folder = dataclasses.replace(Folder.open(exported), **changes)
    return Decoder(plain_session(exported / LAST_LOGITS_GRAPH_FILE), folder)


def answer(decoder, limit):
    return list(generate(decoder, decoder.feed(tiny.TOKENS), limit, Sampler()))


@pytest.mark.parametrize(
    ("pieces", "capacities"),
    [([1, 255, 1, 1, 300, 1], [257, 257, 257, 514, 700, 700]), ([300, 256, 1], [556, 556, 700])],
)
def test_a_growing_cache_gives_the_logits_of_one_run(exported, pieces, capacities):
    tokens = np.random.default_rng(1).integers(tiny.VOCAB, size=sum(pieces)).tolist()
    expected = all_logits(exported, tokens)
    decoder = decoder_of(exported)
    for piece, capacity in zip(pieces, capacities, strict=True):
        logits = decoder.feed(tokens[decoder.length : decoder.length + piece])
        assert worst_row_error(logits, expected[decoder.length - 1]) < tiny.TOLERANCE
        assert decoder.capacity == capacity


def test_greedy_takes_the_likeliest_token_until_it_must_stop(exported):
    tokens = answer(decoder_of(exported, stop_tokens=frozenset()), 8)
    assert tokens == all_logits(exported, tiny.TOKENS + tokens[:7])[-8:].argmax(axis=-1).tolist()
    assert answer(decoder_of(exported, stop_tokens={tokens[-1]}), 99) == tokens[: tokens.index(tokens[-1])]
    assert answer(decoder_of(exported, stop_tokens=frozenset(), context_length=len(tiny.TOKENS) + 2), 99) == tokens[:3]


def test_logits_that_are_not_finite_are_an_error(exported):
    with pytest.raises(ModelError, match="not finite"):
        next(generate(decoder_of(exported), np.array([0, np.nan], np.float32), 1, Sampler()))


@pytest.mark.parametrize(("length", "cause"), [(0, "prompt is empty"), (701, "701 tokens .* context of 700")])
def test_a_prompt_that_cannot_run_is_refused(exported, length, cause):
    with pytest.raises(ModelError, match=cause):
        decoder_of(exported).feed([1] * length)
