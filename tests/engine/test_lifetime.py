"""Steps that are queued ahead, failures, and memory."""

import gc
from unittest import mock

import onnxruntime as ort
import pytest

from nibble_models.errors import ModelError
from nibble_models.export import export
from tests.decoder.net import on_providers
from tests.memory import MIB, held_bytes, mock_capacity, nearly_full, resident_bytes
from tests.models import tiny

from .asking import EXACT, TOKENS, load, mock_count


@on_providers
def test_a_window_layer_holds_only_its_window(target, windowed):
    model = load(windowed, target, batch_tokens=32)
    stream = model.stream(TOKENS, ignore_eos=True)
    next(stream), next(stream)
    assert [pool.used for pool in model._engine._store.caches] == [4, 1]


@pytest.mark.targets("mock-ep")
@pytest.mark.parametrize("family", ["qwen3_5_moe", "lfm2_moe", "gemma4"])
@pytest.mark.parametrize("others", [0, 2])
def test_a_decode_step_is_replayed_and_waits_once_and_not_for_the_next_step(target, family, others, genai_exports):
    model, settings = load(genai_exports / f"{family}-cuda", target), {"temperature": 1, "top_p": 0.9}
    streams = [model.stream(TOKENS[n : n + 4], max_tokens=30, ignore_eos=True, **settings) for n in range(1 + others)]
    for stream in [*streams, *streams[-1:] * 5]:
        next(stream)
    waits, replays = mock_count("nibble_mock_slow_calls"), mock_count("nibble_mock_replays")
    for step in range(1, 6):
        next(stream)
        assert mock_count("nibble_mock_pending") > 8, "the next step must be queued"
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
    neighbour = model.stream([1, 2], **EXACT | {"logit_bias": {9: -1000}})
    pieces = [next(neighbour)]
    with pytest.raises(ModelError, match="not finite"):
        model.generate([[*TOKENS[:20], 9]])
    assert [piece.token_ids[0] for piece in [*pieces, *neighbour]] == expected[0].token_ids
    assert model.generate([TOKENS[:20]], max_tokens=1)[0].cached_tokens == 0, "the NaN may have reached those"


@on_providers
def test_an_interrupt_inside_a_step_leaves_the_model_usable(target, exported):
    model = load(exported, target)
    runner, run = model._engine._runner, model._engine._runner.run
    expected = model.generate([TOKENS[:5]], **EXACT)

    def interrupted():
        run()
        raise KeyboardInterrupt

    with mock.patch.object(runner, "run", interrupted), pytest.raises(KeyboardInterrupt):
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
    with load(windowed, target, cache_tokens=1024) as model:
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
        mock.patch.multiple(ort.OrtValue, numpy=refuse, update_inplace=refuse),
        mock.patch.object(ort, "copy_tensors", refuse),
    ):
        assert load(windowed, target).generate([TOKENS[:5]], **EXACT | {"max_tokens": 30})[0].token_ids == expected
