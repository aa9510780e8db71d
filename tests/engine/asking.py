"""What the tests of the engine share."""

import ctypes
from pathlib import Path

import numpy as np
import pytest

import onnxruntime_ep_nibble as nibble

EXACT = {"max_tokens": 6, "ignore_eos": True, "logprobs": 0, "presence_penalty": 50}
TOKENS = np.random.default_rng(0).integers(256, size=200).tolist()
each_kind = pytest.mark.parametrize("kind", ["plain", "window", "recurrent", "latent"])


def load(folder, target=None, **options):
    """With f32 activations, so that a CPU's results can be compared closely."""
    return nibble.load(folder, target.kind if target else "cpu", accuracy_level=0, **options)


def alone(folder, target, prompts, **settings):
    model = load(folder, target, prefix_cache=False)
    return [model.generate([prompt], **EXACT | settings)[0] for prompt in prompts]


def assert_near(answer, expected, target=None):
    assert answer.token_ids == expected.token_ids, (answer, expected)
    tolerance = 0.05 if target and target.on_gpu else 1e-3
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=tolerance), (answer, expected)


def forced(count):
    """Settings that draw the tokens 1, 2, 3 and so on, so that no rounding can send two answers different ways."""
    biases = {token: 1e4 - 100 * token for token in range(1, count + 1)}
    return EXACT | {"max_tokens": count, "logit_bias": biases, "presence_penalty": 1e5}


def mock_count(name):
    return getattr(ctypes.CDLL(str(Path(nibble.get_library_path()).with_name("libnibble_cuda.so"))), name)()
