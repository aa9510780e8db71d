"""The `NibbleSample` operator, against the exact distribution that `Sampler.odds` gives."""

from dataclasses import replace

import numpy as np
import pytest

from nibble_models.sampling import Sampler
from onnxruntime_ep_nibble.engine.memory import HOST, Buffer, Place
from onnxruntime_ep_nibble.engine.sampler import Ask, Sampling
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


def sampling_of(place, logits, most_asks=1, **settings):
    """With the buffer of its tokens, which are all -7."""
    tokens = Buffer.holding(place, np.full(most_asks, -7, np.int32))
    return Sampling(Buffer.holding(place, np.atleast_2d(logits)), tokens, most_asks, **settings), tokens


def seat_of(sampling, sampler, alternatives=0):
    return sampling.begin(replace(sampler, seed=sampler.seed or 1), PROMPT, alternatives)


def draw(sampling, asks):
    sampling.submit(asks)
    return sampling.collect()


def tokens_of(place, logits, sampler, rows, turns=1, mask=None, **settings):
    """Each draw is at another position, and so has a race of its own."""
    sampling, _ = sampling_of(place, logits, rows, **settings)
    seats = [seat_of(sampling, sampler) for _ in range(rows)]
    asks = [[Ask(seat, 0, 1000 * row + turn, mask=mask) for row, seat in enumerate(seats)] for turn in range(turns)]
    return np.array([each.token for batch in asks for each in draw(sampling, batch)])


def mask_of(tokens, words):
    return np.packbits(np.isin(np.arange(32 * words), tokens), bitorder="little").view(np.int32)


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
    for vocabulary, rows in [(2101, 6), (201_088, 40)] if target.backend == "cuda" else [(2101, 6)]:
        logits = logits_of(vocabulary, dtype)
        found, expected = (tokens_of(place, logits, SAMPLERS[name], rows, 2) for place in (place_of(target), HOST))
        assert (found != expected).sum() <= (vocabulary > 10_000), (found, expected)


@pytest.mark.targets("cuda-ep", "mock-ep")
@pytest.mark.parametrize("limits", [{"top_p": 0.2}, {"top_k": 5}, {"top_k": 30, "top_p": 0.5}, {"min_p": 0.9}], ids=str)
def test_so_it_does_where_most_winners_are_outside_the_limits(target, limits):
    vocabulary, rows = (201_088, 40) if target.backend == "cuda" else (40_000, 5)
    logits, sampler = logits_of(vocabulary, F16) / 20, Sampler(1.0, **limits)
    found, expected = (tokens_of(place, logits, sampler, rows) for place in (place_of(target), HOST))
    assert (found != expected).sum() <= (rows > 5), (found, expected)


@on_providers
def test_an_ask_has_the_same_answer_in_any_batch(target):
    logits, mask = np.stack([logits_of(1203, F16, seed) for seed in range(4)]), mask_of(range(0, 1203, 3), 38)
    sampling, tokens = sampling_of(place_of(target), logits, 12, threads=2)
    samplers = [*SAMPLERS.values(), Sampler(), Sampler(2.0, presence_penalty=1.0)]

    def asks():
        seats = [seat_of(sampling, sampler, alternatives=index % 3) for index, sampler in enumerate(samplers)]
        return [Ask(seat, i % 4, 50 + i, 11 - i, mask=None if i % 2 else mask) for i, seat in enumerate(seats)]

    together = draw(sampling, asks())
    assert tokens.read().tolist() == [-7, *(each.token for each in reversed(together))], together
    assert [len(each.alternatives) for each in together] == [index % 3 for index in range(11)], together
    assert [draw(sampling, [ask])[0] for ask in asks()] == together == draw(sampling, asks()[::-1])[::-1]
    assert draw(sampling, []) == []


@pytest.mark.targets("cpu-ep", "cuda-ep")
@pytest.mark.parametrize("name", ["hot", "top p", "top k and p", "bias and repetition"])
def test_allowed_tokens_have_the_exact_distribution(target, name):
    sampler, logits, allowed = SAMPLERS[name], logits_of(2300), np.r_[4:290:3, 2100:2300]
    drawn = tokens_of(place_of(target), logits, sampler, 4000, mask=mask_of(allowed, 72))
    kept, odds = sampler.odds(sampler.scores(logits, PROMPT)[allowed])
    assert_distributed(drawn, allowed[kept], odds)


@on_providers
@pytest.mark.parametrize("sampler", [Sampler(), Sampler(1e-40), Sampler(1e30, top_k=9), Sampler(1, logit_bias={5: 99})])
def test_a_mask_of_any_length_allows_only_its_tokens(target, sampler):
    logits = logits_of(2100)
    logits[2099] = 30
    sampling, tokens = sampling_of(place_of(target), logits, 4)
    masks = [mask_of([1500], 47), mask_of([31, 2100, 2111, 3000], 99), mask_of([], 66), mask_of([2101], 66)]
    found = draw(sampling, [Ask(seat_of(sampling, sampler, 1), 0, 9, i, mask=mask) for i, mask in enumerate(masks)])
    assert [each.token for each in found] == [1500, 31, -1, -1] and tokens.read().tolist() == [1500, 31, -7, -7], found
    assert found[0].logprob == pytest.approx(logits[1500] - 30, abs=1e-4) and list(found[0].alternatives) == [2099]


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
def test_penalties_count_what_a_seat_has_drawn_while_others_come_and_go(target):
    sampler, logits = Sampler(repetition_penalty=1.2, presence_penalty=0.7, frequency_penalty=0.4), logits_of(300)
    sampling, _ = sampling_of(place_of(target), logits, 12)
    drawn = {}
    for turn in range(30):
        if turn % 3 == 0:
            drawn[seat_of(sampling, sampler)] = []
        if turn % 10 == 9:
            sampling.end(seat := list(drawn)[1])
            del drawn[seat]
        given = Ask(next(iter(drawn)), 0, turn, given=3)
        found = draw(sampling, [given, *(Ask(seat, 0, turn) for seat in drawn)])
        for tokens in drawn.values():
            tokens.append(sampler(logits, PROMPT, tokens))
        assert [each.token for each in found] == [3, *(tokens[-1] for tokens in drawn.values())], turn
    assert len(set(drawn[given.seat])) < 30 and {seat.adjustments for seat in drawn} < set(range(8)), drawn


@on_providers
@each_float
@pytest.mark.parametrize("vocabulary", [3, 256, 2900])
def test_log_probabilities_are_those_of_the_plain_logits(target, dtype, vocabulary):
    logits = logits_of(vocabulary, dtype, step=0.25)
    exact = logits.astype(float) - np.logaddexp.reduce(logits.astype(float))
    sampling, _ = sampling_of(place_of(target), logits, 2)
    seat = seat_of(sampling, Sampler(0.5, logit_bias={1: 30}), alternatives=20)
    found, given = draw(sampling, [Ask(seat, 0, 0), Ask(seat, 0, 0, given=2)])
    assert given == (2, pytest.approx(exact[2], abs=1e-5), found.alternatives), given
    assert (found.token, found.logprob) == (1, pytest.approx(exact[1], abs=1e-5)), found
    assert list(found.alternatives) == np.argsort(-exact, kind="stable")[:20].tolist(), found
    assert list(found.alternatives.values()) == pytest.approx(exact[list(found.alternatives)], abs=1e-5), found


@on_providers
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("where", [0, 518, slice(None)], ids=str)
def test_a_logit_that_is_not_finite_gives_no_token(target, value, where):
    logits = logits_of(519, F16)
    logits[where] = value
    sampling, tokens = sampling_of(place_of(target), np.stack([logits, logits_of(519, F16)]), 4)
    seats = [seat_of(sampling, each) for each in (Sampler(), SAMPLERS["all limits"], SAMPLERS["bias and repetition"])]
    found = draw(sampling, [*(Ask(seat, 0, 0, 0) for seat in seats), Ask(seats[0], 1, 0, 1)])
    assert [each.token for each in found[:3]] == [-1] * 3 and tokens.read()[:2].tolist() == [-7, found[3].token], found


@on_providers
def test_any_bits_in_an_ask_give_a_token_or_none(target):
    random, rows = np.random.default_rng(0), 48
    sampling, _ = sampling_of(place_of(target), logits_of(300), rows)
    odd = np.array([0, 0, -1, 1, np.nan, np.inf, -np.inf, 1e-45, 3e38, 0.5, 1e-42], F32)
    asks = []
    for _ in range(rows):
        seat = seat_of(sampling, Sampler(repetition_penalty=2))
        words = random.choice(odd, len(seat.settings) // 4)
        words[8] = np.int32(seat.adjustments * random.choice([1, -1, 10**6])).view(F32)
        seat.settings = words.tobytes()
        asks.append(Ask(seat, 0, *random.choice([-(2**31), -1, -1, 5, 300, 2**31 - 1], 3)))
    assert all(-1 <= each.token < 300 for each in draw(sampling, asks))
    seat = seat_of(sampling, Sampler())
    assert [each.token for each in draw(sampling, [Ask(seat, -1, 0), Ask(seat, 1, 0), Ask(seat, 0, 0, given=300)])] == [
        -1
    ] * 3


@on_providers
def test_tensors_of_the_wrong_size_are_refused(target):
    place = place_of(target)
    sampling, _ = sampling_of(place, logits_of(9))
    asks, masks = [Ask(seat_of(sampling, Sampler()), 0, 0)], Buffer(place, np.uint8, [2, 9])
    with pytest.raises(ValueError, match="do not fit"):
        sampling.submit(2 * asks)
    sampling._binding.bind_input("masks", *masks.tensor())
    with pytest.raises(RuntimeError, match=r"input masks: expected shape \[2, ?4\]"):
        sampling.submit(asks)
