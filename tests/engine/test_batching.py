"""A request gets what it would get alone, whatever shares its steps."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import onnxruntime_ep_nibble as nibble
from nibble_models.errors import PromptError
from tests.decoder.net import on_providers

from .asking import EXACT, TOKENS, alone, assert_near, each_kind, forced, load


@on_providers
@each_kind
def test_in_a_mixed_batch(target, kind, kinds):
    prompts, settings = [TOKENS[:70], TOKENS[1:2], TOKENS[2:21], TOKENS[3:6]], forced(5)
    answers = load(kinds[kind], target, batch_tokens=24, max_batch=3).generate(prompts, **settings)
    for answer, expected in zip(answers, alone(kinds[kind], target, prompts, **settings), strict=True):
        assert_near(answer, expected, target)


@each_kind
@pytest.mark.parametrize(("accuracy_level", "batch_tokens"), [(0, 12), (4, 44)])
def test_on_a_cpu_a_batch_changes_no_bit(kind, accuracy_level, batch_tokens, kinds):
    """With f32 activations, only in steps so small that the layers keep one kernel."""
    model = nibble.load(
        kinds[kind], "cpu", accuracy_level=accuracy_level, max_batch=4, batch_tokens=batch_tokens, prefix_cache=False
    )
    prompts = [TOKENS[:70], TOKENS[1:2], TOKENS[2:37], TOKENS[3:6], TOKENS[4:30]]
    assert model.generate(prompts, **EXACT) == [model.generate([prompt], **EXACT)[0] for prompt in prompts]


@on_providers
@each_kind
def test_after_preemption(target, kind, kinds):
    prompts, settings = [TOKENS[:61], TOKENS[1:63]], forced(6)
    model = load(kinds[kind], target, cache_tokens=128)
    answers = model.generate(prompts, **settings)
    for answer, expected in zip(answers, alone(kinds[kind], target, prompts, **settings), strict=True):
        assert_near(answer, expected, target)
    counts = model._engine.counts()
    assert counts.preemptions > 0 == counts.blocks_used, counts


@on_providers
@each_kind
def test_prompts_are_scored_together(target, kind, kinds):
    prompts, settings = [TOKENS[:19], TOKENS[:7]], {"max_tokens": 0, "prompt_logprobs": 1}
    answers = load(kinds[kind], target, batch_tokens=12).generate(prompts, **settings)
    [longest] = alone(kinds[kind], target, prompts[:1], **settings)
    for answer, prompt in zip(answers, prompts, strict=True):
        expected = longest.prompt_logprobs[1 : len(prompt)]
        assert answer.prompt_logprobs[1:] == pytest.approx(expected, abs=0.05 if target.on_gpu else 1e-3)


@on_providers
def test_streams_and_threads_do_not_disturb_each_other(target, windowed):
    model, prompts = load(windowed, target), [TOKENS[start : start + 5] for start in range(4)]
    expected = alone(windowed, target, prompts, **forced(6))
    in_turns = zip(*zip(*(model.stream(prompt, **forced(6)) for prompt in prompts), strict=True), strict=True)
    for pieces, each in zip(in_turns, expected, strict=True):
        assert [piece.logprobs[0] for piece in pieces] == pytest.approx(each.logprobs, abs=0.05)
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda prompt: model.generate([prompt], **forced(6))[0], prompts * 2)
        for answer, each in zip(answers, expected * 2, strict=True):
            assert_near(answer, each, target)


def test_each_request_of_a_batch_has_its_own_settings(windowed):
    model = load(windowed)
    settings = [{"temperature": 2, "seed": 7}, {"top_k": 3, "temperature": 9, "seed": 1}, {"logprobs": 4}]
    with contextlib.ExitStack() as streams:
        opened = [streams.enter_context(contextlib.closing(model.stream([1, 2], **EXACT | each))) for each in settings]
        together = list(zip(*zip(*opened, strict=True), strict=True))
    for pieces, each in zip(together, settings, strict=True):
        assert [piece.token_ids[0] for piece in pieces] == alone(windowed, None, [[1, 2]], **each)[0].token_ids


def test_a_small_cache_limits_a_prompt_and_its_answer(exported):
    model = load(exported, cache_tokens=64)
    with pytest.raises(PromptError, match="65 tokens do not fit the cache, which has room for 64"):
        model.generate([[1], TOKENS[:65]])
    [answer] = model.generate([TOKENS[:60]], ignore_eos=True)
    assert (len(answer.token_ids), answer.finish_reason) == (5, "length")


@pytest.mark.parametrize("wrong", [{"max_batch": 0}, {"batch_tokens": "9"}, {"cache_tokens": -1}, {"prefix_cache": 0}])
def test_a_wrong_limit_is_refused_by_name(exported, wrong):
    with pytest.raises(PromptError, match=f"{next(iter(wrong))} must be"):
        load(exported, **wrong)
