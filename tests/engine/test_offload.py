"""`nibble.load` and `nibble.session` with a model that is larger than the GPU."""

import gc
import logging
from dataclasses import asdict
from unittest import mock

import pytest

import onnxruntime_ep_nibble as nibble
from nibble_models.errors import ModelError, PromptError
from nibble_models.folder import GRAPH_FILE
from onnxruntime_ep_nibble.engine import loading
from onnxruntime_ep_nibble.engine.events import Failure
from onnxruntime_ep_nibble.engine.planning import Wishes
from onnxruntime_ep_nibble.inspection.forecast import forecast
from onnxruntime_ep_nibble.inspection.model import Model
from onnxruntime_ep_nibble.server import worker
from tests.memory import held_bytes, mock_capacity

from .asking import assert_near, forced
from .large import CONTEXT, FAMILIES, MARGIN

pytestmark = pytest.mark.targets("mock-ep")
PROMPT = [token * 7 % 136 for token in range(CONTEXT)]


def predicted_for(folder, cap):
    return forecast(Model(str(folder)), "cuda:0", {"gpu_memory": f"{cap}B"}, Wishes())


def cap_of(folder):
    return predicted_for(folder, 1000).needed_bytes + MARGIN


def load(folder, **options):
    return nibble.load(folder, "cuda", 2, **{"gpu_memory": cap_of(folder), "stream_tokens": 16} | options)


def said(call):
    """Its result, and its warnings."""
    handler = mock.Mock(level=logging.WARNING)
    with mock.patch.object(logging.getLogger("onnxruntime_ep_nibble"), "handlers", [handler]):
        return call(), [each.args[0].getMessage() for each in handler.handle.call_args_list]


def steps_of(model):
    """A list that gets each step's tokens, before and after padding."""
    runner, steps = model._engine._runner, []
    runner.run = lambda run=runner.run: (steps.append((runner._step[0], runner._sizes.tokens)), run())
    return steps


@pytest.mark.alone
@pytest.mark.parametrize("family", FAMILIES)
def test_a_load_is_as_predicted_and_its_largest_steps_fit_the_cap(target, large_exports, family):
    folder, short = large_exports[family], [PROMPT[:3], PROMPT[:40]]
    with load(folder, gpu_memory=None) as model:
        expected = model.generate(short, **forced(3))
        assert not model.placement.uses_host, model.placement
    predicted = predicted_for(folder, cap := cap_of(folder))
    with mock_capacity(cap), load(folder) as model:
        placed, limits = asdict(model.placement), model._engine._limits
        assert 0 < placed["host_experts"] < placed["experts"], placed
        others = placed.keys() - {"summary", "host_free_bytes", "stream_tokens"}
        assert all(placed[key] == getattr(predicted, key) for key in others), (placed, predicted)
        assert (limits.length, limits.tokens, limits.sequences) == (
            CONTEXT,
            predicted.batch_tokens,
            predicted.max_batch,
        )
        for answer, right in zip(model.generate(short, **forced(3)), expected, strict=True):
            assert_near(answer, right, target)
        batch = [[index, *PROMPT[:index]] for index in range(limits.sequences + 1)]
        assert all(len(answer.token_ids) == 3 for answer in model.generate(batch, **forced(3)))
        [full] = model.generate([PROMPT[2:]], ignore_eos=True)
        assert (len(full.token_ids), full.finish_reason) == (3, "length"), full
        assert placed["gpu_expert_bytes"] < held_bytes(target) <= cap


def test_with_no_option_it_loads_and_says_so_once(target, large_exports):
    folder, options = large_exports["recurrent"], {"stream_tokens": 16}
    with mock_capacity(held_bytes(target) + cap_of(folder)):
        model, [line] = said(lambda: nibble.load(folder, **options))
        assert f"{model.placement.host_experts} of 512 experts" in line and "cache_tokens=" in line, line
        assert len(model.generate([PROMPT[:3]], max_tokens=2, ignore_eos=True)[0].token_ids) == 2
        model.close()
    [line] = said(lambda: nibble.session(folder / GRAPH_FILE, gpu_memory=f"{cap_of(folder) / 1e6:.1f} MB", **options))[
        1
    ]
    assert "in the host's memory" in line, line
    assert said(lambda: nibble.load(folder).close())[1] == []


def test_a_model_that_fits_with_small_caches_stays_whole_unless_more_are_asked_for(target, large_exports):
    roomy = predicted_for(folder := large_exports["recurrent"], 10**9)
    cap = roomy.gpu_bytes - roomy.spare_bytes + roomy.work_bytes + CONTEXT * roomy.work_bytes_per_token + MARGIN
    with load(folder, gpu_memory=cap) as model:
        assert not model.placement.uses_host and model._engine.max_length == CONTEXT, model.placement
    with load(folder, gpu_memory=cap, cache_tokens=40_000, batch_tokens=64) as model:
        assert model.placement.host_experts and model._engine._store.caches[0].capacity == 626, model.placement


@pytest.mark.parametrize("options", [{"gpu_memory": "2MB"}, {"cache_tokens": 10**6}, {"gpu_reserve": "1MB"}])
def test_a_refusal_reads_no_weights_and_its_need_is_enough(target, large_exports, options):
    refuse = mock.Mock(side_effect=AssertionError("it went on"))
    with (
        mock.patch.multiple(loading, require_own_weights=refuse, _open=refuse),
        pytest.raises(ModelError, match="need") as refusal,
    ):
        load(large_exports["recurrent"], **options)
    assert not refuse.called
    if "gpu_memory" in options:
        needed = str(refusal.value).partition("it needs ")[2].partition(" on the GPU")[0]
        with load(large_exports["recurrent"], gpu_memory=needed) as model:
            assert len(model.generate([PROMPT[:70]], **forced(2))[0].token_ids) == 2


def test_a_wrong_size_is_refused_before_any_export(target):
    for size in ("lots", "-1GB", 8, "", True):
        with pytest.raises(PromptError, match="gpu_memory"):
            nibble.load("/no/such/folder", gpu_memory=size)


def test_few_tokens_are_not_padded_and_a_long_prompt_has_equal_steps(target, large_exports):
    with load(large_exports["recurrent"], batch_tokens=32, prefix_cache=False) as model:
        steps = steps_of(model)
        for length in (5, 35, 50):
            model.generate([PROMPT[:length]], max_tokens=1)
        assert steps == [(5, 5), (32, 32), (3, 3), (25, 25), (25, 25)], steps


def test_threads_are_the_host_s_and_closing_within_a_step_frees_all(target, large_exports):
    gc.collect()
    held = held_bytes(target)
    with mock.patch.object(loading, "_open", wraps=loading._open) as opened:
        model = load(large_exports["recurrent"])
    assert opened.call_args.args[2]["host_threads"] == "2"
    stream = model.stream(PROMPT[:3], ignore_eos=True)
    next(stream)  # The next step is queued.
    model.close()
    assert held_bytes(target) == held


@pytest.mark.alone
def test_memory_that_another_program_takes_fails_a_request_and_not_the_model(target, large_exports):
    with load(large_exports["recurrent"], prefix_cache=False) as model:
        expected = model.generate([PROMPT[:3]], **forced(3))
        with mock_capacity(held_bytes(target)), pytest.raises(ModelError, match="out of memory on the GPU"):
            model.generate([PROMPT[:200]], max_tokens=1)
        assert model.generate([PROMPT[:3]], **forced(3)) == expected
        engine, channel = model._engine, mock.Mock()  # As in a server's process.
        channel.wait.return_value = [[(7, model._request(PROMPT[:200], {"max_tokens": 1}))]]
        with mock_capacity(held_bytes(target)):
            worker._turn(engine, channel)
        failures = [event for _, event in channel.send.call_args.args[0][0] if isinstance(event, Failure)]
        assert len(failures) == 1 and "out of memory" in str(failures[0].error) and not engine.is_busy, failures
        assert model.generate([PROMPT[:3]], **forced(3)) == expected


def test_the_plain_runner_has_room_too(target, large_exports):
    with load(large_exports["recurrent"], operators="quantized") as model:
        assert model.placement.host_experts and not model._engine._runner.layout.is_packed, model.placement
        assert [len(answer.token_ids) for answer in model.generate([PROMPT[:30], [1]], **forced(2))] == [2, 2]
