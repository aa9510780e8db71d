"""What the engine keeps of a GPU for models of real sizes, worked out with no weights and no GPU."""

import pytest

from nibble_models.recipes import Choice
from onnxruntime_ep_nibble.bench.shapes import SHAPES
from onnxruntime_ep_nibble.engine.budget import Room, for_requests
from onnxruntime_ep_nibble.engine.costs import Costs
from onnxruntime_ep_nibble.engine.planning import Wishes
from onnxruntime_ep_nibble.engine.step import Caches, Layout
from onnxruntime_ep_nibble.inspection.forecast import forecast
from onnxruntime_ep_nibble.inspection.model import Model

from .large import write_hollow

MB = 10**6
LAYOUT = Layout(64, (Caches(None, 24 << 16), Caches(128, 24 << 16)), 30 << 21)
COSTS = Costs(LAYOUT, ((1 << 16,) * 24, (1 << 16,) * 24, (1 << 21,) * 30), 131072, 200_000, 2, 80 * MB, 160_000)


@pytest.mark.parametrize(
    ("shape", "choice", "caps"),
    [
        (SHAPES["gpt-oss-20b"], Choice(bits=4), (4, 8)),
        (SHAPES["qwen3.5-35b-a3b"], Choice(), (8,)),
        ({"model_type": "gpt_oss"}, Choice(), (24,)),
    ],
)
def test_the_defaults_give_a_long_context_and_a_prompt_in_one_step(tmp_path, shape, choice, caps):
    model = Model(str(write_hollow(shape, tmp_path, choice)))
    for cap in caps:
        found = forecast(model, None, {"gpu_memory": f"{cap}GB"}, Wishes())
        assert found.refusal is None or found.host_needed_bytes > found.host_free_bytes
        assert found.cache_tokens == 32768 and found.batch_tokens > 4096 + found.max_batch
        assert 0 < found.host_experts < found.experts
        assert 0 <= found.spare_bytes - found.reserve_bytes < cap * 5 * MB


def budget_for(whole, most, **wishes):
    return for_requests(Wishes(**wishes), Room(whole * MB, COSTS), lambda: Room(most * MB, COSTS))


def test_less_room_shrinks_the_sizes_until_nothing_fits():
    rooms = range(4000, 0, -50)
    budgets = [budget_for(-10_000, room) for room in rooms]
    for room, budget in zip(rooms, budgets, strict=True):
        assert budget.reserve <= room * MB or (budget.limits.length, budget.limits.tokens) == (256, 64)
    steps = [budget.limits.tokens for budget in budgets]
    assert steps == sorted(steps, reverse=True) and (budgets[0].limits.length, steps[-1]) == (32768, 64)


def test_weights_leave_only_for_a_cache_that_is_needed_or_asked_for():
    for whole in range(800, 80_000, 400):
        budget = budget_for(whole, whole + 10_000)
        assert budget.reserve <= whole * MB and budget.limits.length >= 4096
        assert whole < 8000 or not budget.is_tight
    assert budget_for(300, 10_000).limits.length == 32768
    asked = budget_for(1000, 10_000, cache_tokens=100_000, batch_tokens=1000)
    assert asked.reserve > 1000 * MB and (asked.limits.length, asked.limits.tokens) == (100_032, 1000)
