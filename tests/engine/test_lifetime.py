"""What one request leaves for the next: reused caches, steps that were queued ahead, and failures."""

import contextlib
import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime as ort
import pytest

import onnxruntime_ep_nibble as nibble
from nibble_models.errors import ModelError
from nibble_models.export import export
from onnxruntime_ep_nibble.engine import core, scheduler
from onnxruntime_ep_nibble.engine.runner import Slot
from tests.decoder.net import on_providers
from tests.memory import MIB, held_bytes, mock_capacity, nearly_full, resident_bytes
from tests.models import tiny

from .test_api import load

EXACT = {"max_tokens": 6, "ignore_eos": True, "logprobs": 0, "presence_penalty": 50}
TOKENS = np.random.default_rng(0).integers(256, size=40).tolist()
each_export = pytest.mark.parametrize("name", ["exported", "windowed"])


@contextlib.contextmanager
def small_steps():
    """Prompts are read 8 tokens at a time, and the caches grow often. Yields the sizes of the prompts' steps."""
    sizes, read = [], Slot.read
    with (
        mock.patch.multiple(core, _CPU_CHUNK=8, _GPU_CHUNK=8),
        mock.patch.object(scheduler, "_SPARE_POSITIONS", 1),
        mock.patch.object(
            Slot, "read", lambda slot, tokens, rows: sizes.append(len(tokens)) or read(slot, tokens, rows)
        ),
    ):
        yield sizes


def assert_near(answer, expected):
    assert answer.token_ids == expected.token_ids, (answer, expected)
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=0.05), (answer, expected)


@on_providers
@each_export
def test_a_request_repeats_to_the_bit_whatever_came_before(target, name, exported, windowed):
    with small_steps() as sizes:
        model = load(locals()[name], target)
        [first] = model.generate([TOKENS[:20]], **EXACT)
        for other in (TOKENS[:20], TOKENS, [*TOKENS[:11], 1], [2]):
            model.generate([other], **EXACT)
            sizes.clear()
            assert model.generate([TOKENS[:20]], **EXACT) == [first], other
            assert name == "windowed" or len(other) < 20 or sizes == [4], sizes


@on_providers
@each_export
@pytest.mark.parametrize("ending", ["stop", "length", "closed"])
@pytest.mark.parametrize("kept", [0, 12])
def test_the_next_turn_reuses_the_caches_and_finds_no_trace_of_a_step_queued_ahead(
    target, name, ending, kept, exported, windowed
):
    """The next prompt has the last answer, or has dropped it as gpt-oss's template drops reasoning."""
    folder = locals()[name]
    with small_steps() as sizes:
        model, long = load(folder, target), EXACT | {"max_tokens": 13}
        [answer] = model.generate([TOKENS[:10]], **long)
        if ending == "stop":
            [stopped] = model.generate([TOKENS[:10]], stop_token_ids=answer.token_ids[-1:], **long | {"max_tokens": 99})
            assert stopped.token_ids == answer.token_ids, stopped
        elif ending == "closed":
            with contextlib.closing(model.stream(TOKENS[:10], **long | {"max_tokens": 99})) as stream:
                assert [next(stream).token_ids[0] for _ in range(13)] == answer.token_ids
        turn = [*TOKENS[:10], *answer.token_ids[:kept], 3, 4, 5]
        sizes.clear()
        [found] = model.generate([turn], **EXACT)
        assert sum(sizes) == 3 or (name == "windowed" and kept and sum(sizes) <= 3 + kept), sizes
        assert_near(found, load(folder, target).generate([turn], **EXACT)[0])


@on_providers
def test_a_window_layer_keeps_only_its_window(target, windowed):
    model = load(windowed, target)
    model.generate([TOKENS], max_tokens=1)
    rows = [cache.buffer.shape[2] for cache in model._engine._idle.slot.caches]
    assert rows[0] == rows[1] < 20 < 500 < rows[2] == rows[3], rows


@on_providers
def test_streams_and_threads_do_not_disturb_each_other(target, windowed):
    model, prompts = load(windowed, target), [TOKENS[start : start + 5] for start in range(4)]
    settings = EXACT | {"temperature": 2, "seed": 7}
    expected = model.generate(prompts, **settings)
    in_turns = zip(*zip(*(model.stream(prompt, **settings) for prompt in prompts), strict=True), strict=True)
    assert [[piece.logprobs[0] for piece in pieces] for pieces in in_turns] == [each.logprobs for each in expected]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: model.generate([prompt], **settings)[0], prompts * 2)) == expected * 2


def mock_count(name):
    return getattr(ctypes.CDLL(str(Path(nibble.get_library_path()).with_name("libnibble_cuda.so"))), name)()


@pytest.mark.targets("mock-ep")
def test_a_decode_step_waits_once_and_not_for_the_next_step(target, exported):
    stream = load(exported, target).stream(TOKENS[:4], max_tokens=20, temperature=1, top_p=0.9, ignore_eos=True)
    for _ in range(4):
        next(stream)
    waits, replays = mock_count("nibble_mock_slow_calls"), mock_count("nibble_mock_replays")
    for step in range(1, 6):
        next(stream)
        assert mock_count("nibble_mock_pending") > 4 * tiny.LAYERS, "the next step must be queued"
        found = mock_count("nibble_mock_slow_calls") - waits, mock_count("nibble_mock_replays") - replays
        assert found == (step, step), found


@on_providers
def test_an_overflow_is_an_error_and_the_model_goes_on(target, tmp_path):
    """One token's embedding passes f16's range."""
    weights = tiny.tensors()
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    weights["model.embed_tokens.weight"][9] = 3e4
    config = {"tie_word_embeddings": False, "embedding_multiplier": 1e4}
    export(tiny.write_checkpoint(tmp_path / "checkpoint", weights, **config), tmp_path / "out")
    model = load(tmp_path / "out", target)
    expected = model.generate([[1, 2]], **EXACT | {"logit_bias": {9: -1000}})
    for prompt, settings in [([1, 9], {}), ([1, 9, 2], {"prompt_logprobs": 0}), ([1, 2], {"logit_bias": {9: 1e5}})]:
        with pytest.raises(ModelError, match=r"logits after token [123] are not finite.*--float bf16"):
            model.generate([prompt], max_tokens=4, **settings)
    assert model.generate([[1, 2]], **EXACT | {"logit_bias": {9: -1000}}) == expected


@on_providers
def test_an_interrupt_inside_a_step_leaves_the_model_usable(target, exported):
    model, run = load(exported, target), Slot._run
    expected = model.generate([TOKENS[:5]], **EXACT)

    def interrupted(slot, tokens):
        run(slot, tokens)
        raise KeyboardInterrupt

    with mock.patch.object(Slot, "_run", interrupted), pytest.raises(KeyboardInterrupt):
        model.generate([[*TOKENS[:5], 1, 2]], **EXACT)
    assert model.generate([TOKENS[:5]], **EXACT) == expected


@pytest.mark.targets("cuda-ep", "mock-ep")
@pytest.mark.alone
def test_a_full_gpu_is_an_error_and_the_model_goes_on(target, tmp_path):
    export(tiny.write_checkpoint(tmp_path / "checkpoint", max_position_embeddings=2**20), tmp_path / "out")
    model = load(tmp_path / "out", target)
    expected = model.generate([TOKENS[:5]], **EXACT)
    with nearly_full(target):
        with pytest.raises(ModelError, match="out of memory on the GPU") as kept:
            model.generate([[1] * 10**6])
        assert model.generate([TOKENS[:5]], **EXACT) == expected, kept
    if target.backend == "mock":  # The caches fit, and the step's working memory does not.
        with mock_capacity(held_bytes(target) + 3 * MIB), pytest.raises(ModelError, match="out of memory on the GPU"):
            model.generate([[1] * 4000])
        assert model.generate([TOKENS[:5]], **EXACT) == expected


@on_providers
@pytest.mark.alone
def test_memory_is_flat_and_closing_frees_it(target, windowed):
    held = (lambda: held_bytes(target)) if target.on_gpu else resident_bytes
    load(windowed, target).close()
    gc.disable()
    before, marks = held(), []
    with load(windowed, target) as model:
        for turn in range(5):
            steps = 8 if target.backend == "mock" else 500
            for seed in range(1 if target.backend == "mock" else 4):
                model.generate([[turn, seed]], max_tokens=steps, temperature=1, top_k=9, ignore_eos=True)
            marks.append(held())
        unfinished = model.stream([1], ignore_eos=True)
        next(unfinished)
    assert marks[-1] - marks[1] <= (0 if target.on_gpu else MIB), marks
    assert target.backend != "mock" or held() == before < marks[0], (before, marks, held())
    for use in (lambda: next(unfinished), lambda: model.generate(["a"])):
        with pytest.raises(ModelError, match="the model is closed"):
            use()


@pytest.mark.targets("cuda-ep", "mock-ep")
def test_no_copy_is_left_to_onnx_runtime_s_python_layer(target, windowed):
    """In onnxruntime-gpu those do not wait for the plugin's stream, and so would give the token of the step before."""
    expected = load(windowed, target).generate([TOKENS[:5]], **EXACT | {"max_tokens": 30})[0].token_ids
    refuse = mock.Mock(side_effect=AssertionError("an unordered copy"))
    with (
        small_steps(),
        mock.patch.multiple(ort.OrtValue, numpy=refuse, update_inplace=refuse),
        mock.patch.object(ort, "copy_tensors", refuse),
    ):
        assert load(windowed, target).generate([TOKENS[:5]], **EXACT | {"max_tokens": 30})[0].token_ids == expected
