"""The scheduler, the pools and the prefix cache, with a model made of hashes."""

from collections import defaultdict
from dataclasses import replace
from random import Random

import pytest

from nibble_models.sampling import Sampler
from onnxruntime_ep_nibble.engine.budget import Room, for_requests
from onnxruntime_ep_nibble.engine.costs import Costs
from onnxruntime_ep_nibble.engine.events import Failure, Progress, Token
from onnxruntime_ep_nibble.engine.planning import Wishes, plan_limits
from onnxruntime_ep_nibble.engine.request import Request
from onnxruntime_ep_nibble.engine.step import Caches, Layout

from .simulation import CONTEXT, POISON, VOCABULARY, Simulation, digests, drawn_from

FULL = Caches(None, 1)
LAYOUTS = {
    "plain": Layout(4, (FULL,), None),
    "windows": Layout(4, (FULL, Caches(6, 1), Caches(9, 1)), None),
    "recurrent": Layout(4, (FULL,), 1),
    "both": Layout(8, (FULL, Caches(8, 1)), 1),
    "unpacked": Layout(4, (Caches(None, 0),), 1, is_packed=False, scores_every_row=False),
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
ahead_or_not = pytest.mark.parametrize("runs_ahead", [False, True])


def request(prompt, max_tokens=3, seed=0, **more):
    return Request(list(prompt), Sampler(seed=seed), max_tokens, **more)


def expected_answer(asked, max_length):
    tokens = list(asked.prompt)
    while len(tokens) - len(asked.prompt) != asked.max_tokens and len(tokens) <= max_length:
        tokens.append(drawn_from(digests(tokens)[-1], asked.sampler.seed))
        if tokens[-1] in asked.stop_tokens:
            break
    return tokens[len(asked.prompt) :]


def finish(engine, *requests):
    for key, each in enumerate(requests):
        engine.submit(key, each)
    events = [[] for _ in requests]
    while engine.is_busy:
        for key, event in engine.step():
            events[key].append(event)
    return events


def drawn(events):
    return [event.draw.token for event in events if isinstance(event, Token)]


def tight_limits(layout, wishes):
    """As beside experts on the host."""
    costs = Costs(layout, ((1,),) * (len(layout.caches) + (layout.state_bytes is not None)), CONTEXT, 1, 1, 0, 0)
    return replace(for_requests(wishes, Room(-1, costs), lambda: Room(1 << 30, costs)).limits, streamed=2)


def random_request(random, earlier, max_length):
    base = random.choice(earlier)
    prompt = base[: random.choice([len(base), random.randint(0, len(base))])]
    prompt += random.choices(range(VOCABULARY), k=random.choice([0, 1, 5, 30]) if prompt else 20)
    prompt = prompt[: max_length + 1 if random.random() < 0.1 else max_length - 9]
    return request(
        prompt + [POISON] * (random.random() < 0.05),
        random.choice([0, 1, 2, 9, 40, None]),
        random.randint(0, 2),
        stop_tokens=frozenset([0] * (random.random() < 0.3)),
        prompt_logprobs=0 if random.random() < 0.15 else None,
        rewritten=random.choice([0, min(2, len(prompt) - 1)]),
        last_role=random.choice([None, "user", "tool"]),
    )


def assert_right(asked, events, max_length, is_cancelled):
    failures = [str(event.error) for event in events if isinstance(event, Failure)]
    if len(asked.prompt) > max_length or POISON in asked.prompt:
        assert not drawn(events) and (failures or is_cancelled or asked.max_tokens == 0), events
        return
    expected = expected_answer(asked, max_length)
    assert not failures and drawn(events) == expected[: len(drawn(events)) if is_cancelled else None], (asked, events)
    scores = [draw.logprob for event in events if isinstance(event, Progress) for draw in event.scores]
    wanted = [] if asked.prompt_logprobs is None else digests(asked.prompt)[:-1]
    assert scores == wanted[: len(scores) if is_cancelled else None]
    if not is_cancelled:
        assert events[-1].finish_reason if expected else events[-1].unread == 0, events


@each_layout
@ahead_or_not
@pytest.mark.parametrize("seed", range(10))
def test_no_order_of_requests_loses_a_block_starves_a_request_or_changes_an_answer(layout, runs_ahead, seed):
    random, device = Random(seed), Simulation(layout, runs_ahead)
    sizes = random.choice([1, 3, 8]), random.choice([3, 16, 64]), random.choice([60, 130, 400, None])
    wishes = Wishes(*sizes, prefix_cache=seed > 0)
    engine = device.engine(wishes, tight_limits(layout, wishes) if seed >= 6 else None)
    requests, events, cancelled, earlier, idle = [], defaultdict(list), set(), [[]], 0
    while len(requests) < 60 or engine.is_busy:
        while len(requests) < 60 and random.random() < (0.15 if engine.is_busy else 0.8):
            requests.append(asked := random_request(random, earlier, engine.max_length))
            engine.submit(len(requests) - 1, asked)
            if POISON not in asked.prompt:
                earlier += [asked.prompt, asked.prompt + expected_answer(asked, engine.max_length)]
        if requests and random.random() < 0.05:
            cancelled.add(key := random.randrange(max(len(requests) - 8, 0), len(requests)))
            engine.cancel(key)
        oldest = engine._scheduler.running[:1]
        before = [each.read for each in oldest]
        for key, event in engine.step():
            assert key not in cancelled
            events[key].append(event)
        is_stuck = before == [each.read for each in oldest] and not any(each.is_over for each in oldest)
        idle = idle + 1 if engine.is_busy and is_stuck else 0
        assert idle < 50, "the oldest request must go on, however many come after it"
    for key, asked in enumerate(requests):
        assert_right(asked, events[key], engine.max_length, key in cancelled)
    assert engine.counts().blocks_used == device.seats == engine._store.rows.used == 0
    for pool in (*engine._store.pools, engine._store.rows):
        assert sorted([*pool._free, *pool._idle]) == list(range(pool.capacity))
        assert pool._idle.keys() == pool._on_loss.keys()


@each_layout
@ahead_or_not
def test_the_youngest_is_preempted_and_goes_on(layout, runs_ahead):
    engine = Simulation(layout, runs_ahead).engine(Wishes(cache_tokens=100))
    requests = [request([index] * 10, 60) for index in range(4)]
    assert [drawn(each) for each in finish(engine, *requests)] == [expected_answer(each, 100) for each in requests]
    assert engine.counts().preemptions > 0


@ahead_or_not
def test_answers_go_first_and_prompts_share_the_rest_of_a_step(runs_ahead):
    """A CPU, which does not run ahead, cuts a prompt where it would if that were alone."""
    device, requests = Simulation(LAYOUTS["plain"], runs_ahead), [request([1] * 5, 4), request([2] * 30, 2)]
    finish(device.engine(Wishes(3, batch_tokens=16)), *requests, request([3] * 9, 1))
    on_cpu = [[5], [1, 13], [1, 13], [1, 4, 9], [1]]
    assert device.steps == ([[5, 11], [1, 15], [1, 4, 9], [1, 1]] if runs_ahead else on_cpu)


@each_layout
@ahead_or_not
def test_choices_of_one_prompt_read_it_once(layout, runs_ahead):
    device, requests = Simulation(layout, runs_ahead), [request([1, 2, 3] * 9, 5, seed) for seed in range(6)]
    events = finish(device.engine(Wishes()), *requests)
    assert [drawn(each) for each in events] == [expected_answer(each, CONTEXT) for each in requests]
    assert sum(map(sum, device.steps)) == 27 + 6 * 4, device.steps


@each_layout
@ahead_or_not
def test_a_shared_start_is_read_once_or_with_a_state_twice(layout, runs_ahead):
    engine, start = Simulation(layout, runs_ahead).engine(Wishes()), [1, 2, 3] * 14
    cached = [finish(engine, request(start + [index] * 20))[0][0].cached for index in range(4)]
    assert cached == [0, 42 * (layout.state_bytes is None), 42, 42]


@each_layout
@ahead_or_not
def test_a_chat_goes_on_from_its_answer_or_from_before_what_the_template_rewrites(layout, runs_ahead):
    engine, first = Simulation(layout, runs_ahead).engine(Wishes()), request([1, 2, 3] * 7, 30, rewritten=2)
    [events] = finish(engine, first)
    for prompt, cached in ((first.prompt + drawn(events) + [4], 50), (first.prompt[:-2] + [4] * 9, 19)):
        assert finish(engine, request(prompt, 1))[0][0].cached == cached


@each_layout
@ahead_or_not
def test_a_device_with_less_memory_than_planned_fails_only_what_cannot_fit(layout, runs_ahead):
    engine = Simulation(layout, runs_ahead, room=64 // layout.block_size).engine(Wishes())
    requests = [request([1] * 20, 30), request([2] * 90), request([3] * 20, 30), request([4] * 20, 90)]
    events = finish(engine, *requests)
    assert [drawn(events[index]) for index in (0, 2)] == [expected_answer(requests[index], 99) for index in (0, 2)]
    assert all("out of memory" in str(events[index][-1].error) for index in (1, 3))
    assert engine.counts().blocks_used == 0


@pytest.mark.parametrize("state", [None, 63 << 20])
@pytest.mark.parametrize("window", [128, 4096])
@pytest.mark.parametrize("free", [8 << 30, 65 << 30])
def test_the_pools_fit_the_device(state, window, free):
    layout = Layout(64, (Caches(None, 3 << 19), Caches(window, 3 << 19)), state)
    limits = plan_limits(layout, Wishes(is_server=True), 131072, free, on_gpu=True)
    sizes = [3 << 19, 3 << 19, state]
    taken = sum(pool.first * size for pool, size in zip(limits.pools, sizes, strict=False))
    assert free // 2 < taken < free - (2 << 30) and limits.length >= 32768, limits
