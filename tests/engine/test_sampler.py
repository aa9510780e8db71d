"""The `NibbleSample` operator, against the exact distribution that `Sampler.odds` gives."""

from dataclasses import replace

import numpy as np
import pytest

from nibble_models.sampling import Sampler
from onnxruntime_ep_nibble.engine.memory import HOST, Buffer, Place
from onnxruntime_ep_nibble.engine.runner import CURSOR
from onnxruntime_ep_nibble.engine.sampler import Drawer, SamplerSession
from onnxruntime_ep_nibble.nodes.layers import F16, F32
from tests.decoder.net import each_float, on_providers

PROMPT = [3, 3, 40, 299]
SAMPLERS = {
    "plain": Sampler(1.0),
    "cold": Sampler(0.3),
    "hot": Sampler(4.0),
    "top k": Sampler(2.0, top_k=12),
    "top p": Sampler(1.5, top_p=0.7),
    "min p": Sampler(1.5, min_p=0.1),
    "top k and p": Sampler(3.0, top_k=40, top_p=0.6),
    "all limits": Sampler(3.0, top_k=300, top_p=0.9, min_p=0.2),
    "bias and repetition": Sampler(1.0, top_p=0.95, repetition_penalty=3.0, logit_bias={7: 9.0, 40: -2.0, 5: -100}),
}
each_sampler = pytest.mark.parametrize("name", SAMPLERS)


def logits_of(vocabulary, dtype=F32, seed=0, step=None):
    """With a `step`, many are equal."""
    logits = np.random.default_rng(seed).normal(0, 2.5, vocabulary)
    logits[[token for token in PROMPT if token < vocabulary]] = 6
    return (logits if step is None else np.round(logits / step) * step).astype(dtype)


def place_of(target):
    return Place("cuda", 0) if target.on_gpu else HOST


def drawer_of(place, logits, sampler, rows=1, alternatives=0, variant=None):
    """Each row is at another position, and so has a race of its own."""
    cursors = np.zeros(rows, CURSOR)
    cursors["length"] = 1000 * np.arange(rows)
    buffers = Buffer.holding(place, np.tile(logits, (rows, 1))), Buffer.holding(place, cursors)
    session = SamplerSession(place, logits.dtype, variant)
    return Drawer.of_answer(session, *buffers, replace(sampler, seed=sampler.seed or 1), PROMPT, alternatives), buffers[
        1
    ]


def draw(drawer):
    drawer.submit()
    return drawer.collect()


def tokens_of(place, logits, sampler, rows, turns=1, variant=None):
    drawer, _ = drawer_of(place, logits, sampler, rows, variant=variant)
    return np.array([[each.token for each in draw(drawer)] for _ in range(turns)]).reshape(-1)


def assert_distributed(drawn, tokens, odds):
    """Pearson's test, with rare tokens pooled. A right sampler fails it about once in a million."""
    assert set(drawn) <= set(tokens), sorted(set(drawn) - set(tokens))
    order = np.argsort(-odds)
    found, expected = np.bincount(drawn, minlength=tokens.max() + 1)[tokens[order]], odds[order] * len(drawn)
    pools = np.unique((np.cumsum(expected) - expected) // 30, return_inverse=True)[1]
    pools = np.minimum(pools, max(pools.max() - (np.bincount(pools, expected)[-1] < 10), 0))
    found, expected = np.bincount(pools, found), np.bincount(pools, expected)
    statistic, freedom = ((found - expected) ** 2 / expected).sum(), len(expected) - 1
    assert statistic <= freedom + 5 * (2 * freedom) ** 0.5 + 20, (statistic, freedom)


@pytest.mark.parametrize(
    ("settings", "odds"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_k": 2, "top_p": 0.55}, [0, 1, 0, 0]),
        ({"min_p": 0.6}, [0, 4, 0, 3]),
        ({"repetition_penalty": 2}, [1, 2, 2**0.5, 3]),
        ({"presence_penalty": np.log(2)}, [1, 4, 1, 3]),
        ({"frequency_penalty": np.log(2)}, [1, 4, 0.5, 3]),
        ({"logit_bias": {0: np.log(5)}}, [5, 4, 2, 3]),
    ],
)
def test_the_reference_has_the_odds_that_the_settings_mean(settings, odds):
    sampler, logits = Sampler(**{"temperature": 1} | settings), np.log([1, 4, 2, 3])
    tokens, found = sampler.odds(sampler.scores(logits, prompt=[1, 1], drawn=[2, 2]))
    assert np.bincount(tokens, found, 4) == pytest.approx(np.divide(odds, sum(odds)))
    assert sampler(logits, [1, 1], [2, 2]) in tokens


@pytest.mark.targets("cpu-ep", "cuda-ep")
@each_sampler
@pytest.mark.parametrize(("vocabulary", "step"), [(700, None), (700, 1.0), (20_011, None)])
def test_tokens_have_the_exact_distribution(target, name, vocabulary, step):
    sampler, logits = SAMPLERS[name], logits_of(vocabulary, step=step)
    rows = 40_000 if vocabulary < 1000 else 1000
    if sampler.adjusts_logits:  # A second turn would have other odds.
        drawn = tokens_of(place_of(target), logits, sampler, rows // 4)
    else:
        drawn = tokens_of(place_of(target), logits, sampler, rows // 10, turns=10 if vocabulary < 1000 else 40)
    assert_distributed(drawn, *sampler.odds(sampler.scores(logits, PROMPT)))


def test_that_test_sees_a_temperature_that_is_off_by_a_twentieth():
    logits = logits_of(700)
    drawn = tokens_of(HOST, logits, Sampler(1.05), 4000, turns=10)
    with pytest.raises(AssertionError):
        assert_distributed(drawn, *Sampler(1.0).odds(logits.astype(float)))


@pytest.mark.targets("cuda-ep", "mock-ep")
@each_sampler
@each_float
def test_a_seed_draws_the_tokens_that_it_draws_on_the_cpu(target, name, dtype):
    for vocabulary, rows in [(601, 12), (201_088, 40)] if target.backend == "cuda" else [(601, 12)]:
        logits = logits_of(vocabulary, dtype)
        found, expected = (tokens_of(place, logits, SAMPLERS[name], rows, 2) for place in (place_of(target), HOST))
        assert (found != expected).sum() <= (vocabulary > 1000), (found, expected)


@pytest.mark.targets("cpu-ep")
def test_every_instruction_set_draws_the_same(target):
    logits, sampler = logits_of(3001, F16), SAMPLERS["top k and p"]
    drawn = [tokens_of(HOST, logits, sampler, 50, variant=variant).tolist() for variant in target.variants()]
    assert all(each == drawn[0] for each in drawn), drawn


@on_providers
def test_a_seed_repeats_and_another_does_not(target):
    drawn = [
        tokens_of(place_of(target), logits_of(400), Sampler(2.0, seed=seed), 8).tolist() for seed in (5, 5, 5 + 2**40)
    ]
    assert drawn[0] == drawn[1] != drawn[2], drawn


@on_providers
@pytest.mark.parametrize(
    "sampler", [Sampler(), Sampler(1e-40), Sampler(9, top_k=1), Sampler(9, top_p=0), Sampler(9, min_p=1)]
)
def test_the_best_token_always_stays(target, sampler):
    logits = logits_of(9000)
    logits[8999] = 20
    assert set(tokens_of(place_of(target), logits, sampler, 2)) == {8999}


@on_providers
def test_ties_go_to_the_lower_token(target):
    logits = np.zeros(600, F16)
    logits[:300:2] = -0.0
    assert set(tokens_of(place_of(target), logits, Sampler(), 2)) == {0}
    assert set(tokens_of(place_of(target), logits, Sampler(1, top_k=6, top_p=0.45), 30)) == {0, 1, 2}


@on_providers
def test_penalties_count_what_has_been_drawn_and_the_cursor_moves(target):
    sampler, logits = Sampler(repetition_penalty=1.2, presence_penalty=0.7, frequency_penalty=0.4), logits_of(300)
    drawer, cursor = drawer_of(place_of(target), logits, sampler)
    drawn = []
    for _ in range(30):
        expected = sampler(logits, PROMPT, drawn)
        drawn.append(draw(drawer)[0].token)
        assert drawn[-1] == expected, drawn
    assert len(set(drawn)) < len(drawn) and cursor.read().tolist() == [(drawn[-1], 30, 30)], (drawn, cursor.read())


@on_providers
@each_float
@pytest.mark.parametrize("vocabulary", [3, 256, 2900])
def test_log_probabilities_are_those_of_the_plain_logits(target, dtype, vocabulary):
    logits = logits_of(vocabulary, dtype, step=0.25)
    exact = logits.astype(float) - np.logaddexp.reduce(logits.astype(float))
    [found] = draw(drawer_of(place_of(target), logits, Sampler(0.5, logit_bias={1: 30}), alternatives=20)[0])
    assert (found.token, found.logprob) == (1, pytest.approx(exact[1], abs=1e-5)), found
    assert list(found.alternatives) == np.argsort(-exact, kind="stable")[:20].tolist(), found
    assert list(found.alternatives.values()) == pytest.approx(exact[list(found.alternatives)], abs=1e-5), found


@on_providers
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("where", [0, 518, slice(None)], ids=str)
def test_a_logit_that_is_not_finite_gives_no_token(target, value, where):
    logits = logits_of(519, F16)
    logits[where] = value
    for sampler in (Sampler(), SAMPLERS["all limits"], SAMPLERS["bias and repetition"]):
        drawer, cursor = drawer_of(place_of(target), logits, sampler)
        assert draw(drawer)[0].token == -1 and cursor.read().tolist() == [(0, 0, 0)], sampler


@on_providers
def test_any_bits_in_the_settings_give_a_token_or_none(target):
    random, place, rows = np.random.default_rng(0), place_of(target), 24
    logits, cursors = Buffer.holding(place, np.tile(logits_of(300), (rows, 1))), Buffer(place, CURSOR, [rows])
    session = SamplerSession(place, F32)
    like = Drawer.of_answer(session, logits, cursors, Sampler(repetition_penalty=2), PROMPT)._kept[1]
    odd = np.array([0, -1, 1, np.nan, np.inf, -np.inf, 1e-45, 3e38, 0.5, 1e-42], F32)
    settings = random.choice(odd, like[0].size // 4).view(like[0].dtype)
    for adjustments in (np.zeros((0, 300), like[2].dtype), np.ones((rows, 300), like[2].dtype)):
        assert all(-1 <= each.token < 300 for each in draw(Drawer(session, logits, cursors, settings, adjustments)))


@on_providers
def test_tensors_of_the_wrong_size_are_refused(target):
    place = place_of(target)
    drawer = Drawer.of_answer(
        SamplerSession(place, F32), Buffer(place, F32, [2, 9]), Buffer(place, CURSOR, [1]), Sampler(), []
    )
    with pytest.raises(RuntimeError, match=r"input cursors: expected shape \[2, ?12\]"):
        drawer.submit()
