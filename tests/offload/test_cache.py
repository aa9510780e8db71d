"""The GPU's cache of much used experts: it must help, and no bit may depend on what it holds."""

import re
from dataclasses import replace

import numpy as np
import pytest

from onnxruntime_ep_nibble._log import VERBOSE, captured_log
from onnxruntime_ep_nibble.bench.routing_model import CACHE, FIXED, MACHINES, simulate
from onnxruntime_ep_nibble.bench.routing_replay import Layers
from onnxruntime_ep_nibble.nodes.layers import BF16, F16, F32, MXFP4, NVFP4, Experts
from tests.decoder.net import Net, check_logged
from tests.decoder.test_mixture_fusion import shared
from tests.offload.test_layers import MIXTURES
from tests.ops.cases import CASES, GPT_OSS, Case
from tests.ops.checks import Trial, model_of, run

pytestmark = pytest.mark.targets("cuda-ep", "mock-ep")

STREAM_TOKENS = 24
SMALL = Experts(hidden=96, inter=64, experts=8, top_k=2)
WARNING = "keeps its experts in fixed places"
LAYERS = {
    "int4": replace(SMALL, bias=True, attributes=GPT_OSS),
    "int4-zeros-b16-f32": replace(SMALL, block=16, zeros=True, dtype=F32, activation="gelu"),
    "int4-per-channel-bf16": replace(SMALL, hidden=70, inter=38, block=None, dtype=BF16, activation="relu"),
    "int8": replace(SMALL, hidden=384, inter=128, bits=8, block=128, activation="silu", fc3=True),
    "int8-zeros-b16": replace(SMALL, bits=8, block=16, zeros=True, bias=True, activation="identity"),
    "int2": replace(SMALL, bits=2),
    "mxfp4": replace(SMALL, bias=True, **MXFP4),
    "mxfp4-bf16": replace(SMALL, dtype=BF16, **MXFP4),
    "nvfp4-f32": replace(SMALL, dtype=F32, **NVFP4),
    "nvfp4-bf16": replace(SMALL, dtype=BF16, **NVFP4),
    "many-experts": replace(SMALL, hidden=32, inter=32, experts=300),
}


class Split:
    """A session of one node. Its first experts start on the host."""

    def __init__(self, target, layer, share, **options):
        self._target, self._layer, self._rng = target, layer, np.random.default_rng(0)
        self._node = layer.node(self._rng)
        options |= {"host_experts": share, "stream_tokens": str(STREAM_TOKENS)}
        self._session = target.session(model_of(self._node, self.feeds(1)), options, log_level=VERBOSE)

    def feeds(self, tokens, favoured=()):
        feeds = self._layer.feeds(self._rng, tokens)
        feeds["router_probs"][:, list(favoured)] += 20
        return feeds

    def run(self, feeds):
        return run(self._target, self._session, self._node, feeds).tobytes()

    def host_routes(self):
        """So far. The log has the count whenever a run is not a replay, as one that streams never is."""
        with captured_log() as log:
            self.run(self.feeds(STREAM_TOKENS))
        return int(re.search(r"host_routes=(\d+)", log.text)[1])

    def misses(self, *runs):
        before = self.host_routes()
        for feeds in runs:
            self.run(feeds)
        return self.host_routes() - before

    def favour(self, experts, tokens=11):
        for _ in experts:
            self.run(self.feeds(tokens, experts))


@pytest.mark.parametrize(("name", "level"), [*((name, "0") for name in LAYERS), ("int4", "4"), ("nvfp4-bf16", "4")])
def test_the_bits_are_those_of_the_host_whatever_ran_before(target, name, level):
    layer = LAYERS[name]
    with captured_log() as log:
        on_host, split = (Split(target, layer, share, accuracy_level=level, fetch_fc2="0") for share in ("1", "0.5"))
        runs = [on_host.feeds(tokens) for tokens in (1, 9, STREAM_TOKENS)] + [on_host.feeds(6, (0, 1))]
        expected = [on_host.run(feeds) for feeds in runs]
        assert [split.run(feeds) for feeds in runs] == expected, "the bits depend on the share"
        split.favour((0, 1))
        assert split.misses(runs[-1]) == 0, "the favoured experts have not moved"
        assert [split.run(feeds) for feeds in runs] == expected, "the bits depend on the places"
    assert WARNING not in log.text, log.text


@pytest.mark.parametrize("name", LAYERS)
def test_a_fetched_fc2_gives_the_bits_of_the_host(target, name):
    with captured_log() as log:
        on_host = Split(target, LAYERS[name], "1", fetch_fc2="0")
        runs = [on_host.feeds(tokens, favoured) for tokens, favoured in [(1, ()), (1, (0, 7)), (2, ()), (4, (1,))]]
        runs += [on_host.feeds(STREAM_TOKENS), runs[0]]
        expected = [on_host.run(feeds) for feeds in runs]
        for share, fetched in [("1", "1"), ("0.5", "1"), ("1", "0.3"), ("0.5", "0.7")]:
            split = Split(target, LAYERS[name], share, fetch_fc2=fetched)
            split.favour((1,))
            assert [split.run(feeds) for feeds in runs] == expected, f"other bits with {share=} and {fetched=}"
    channels = set(re.findall(r"tokens=1 cache=true fetched_channels=([1-9]\d*)", log.text))
    assert len(channels) == 2, log.text
    for count in channels:
        assert name != "many-experts" or f"tokens=4 cache=true fetched_channels={count} " in log.text, log.text


@pytest.mark.targets("cuda-ep")
@pytest.mark.parametrize("name", [name for name in MIXTURES if CASES[name].layer.bits])
def test_every_quantized_case_has_the_bits_of_the_host(target, name):
    """These have extreme scales and inputs too. Only which NaN a NaN is may differ."""
    case = CASES[name]
    node, runs = case.build()
    found = []
    for share, fetches in [("1", "0"), ("0.3", "0"), ("0.6", "1"), ("0.6", "0.6")]:
        options = case.options | {"host_experts": share, "stream_tokens": str(10**6), "fetch_fc2": fetches}
        session = target.session(model_of(node, runs[0]), options, config=case.config)
        outputs = [run(target, session, node, feeds, case.skew).astype(F32) for feeds in runs * 2]
        found.append([np.where(np.isnan(output), np.nan, output).tobytes() for output in outputs])
    assert all(other == found[0] for other in found), "the bits depend on the places"


def test_the_cache_follows_the_routing(target):
    with captured_log() as log:
        split, fixed = Split(target, SMALL, "0.75"), Split(target, SMALL, "0.75", expert_cache="0")
        for favoured in ((0, 1), (2, 3)):
            steps = [fixed.feeds(1, favoured) for _ in range(70)]
            assert split.misses(*steps[:64]) < 128, "no expert has moved"
            assert split.misses(*steps[64:]) == 0, "the favoured experts are not on the GPU"
        assert fixed.misses(*steps) == 140, "experts have moved with no cache"
    assert WARNING not in log.text, log.text


def test_replayed_steps_of_several_layers_have_the_same_bits_for_any_share(target, tmp_path):
    layers, logits = Layers(SMALL, 2, tmp_path), drifting_logits(12, 2)
    first, *others = (layers.replay(layers.open(share, cache=True), logits)[1] for share in (0, 0.25, 0.75))
    assert others == [first, first], "the bits depend on the places"


def drifting_logits(steps, tokens):
    """For two layers. Another two experts are favoured in each third of the steps."""
    logits = np.random.default_rng(0).standard_normal((steps, tokens, 2, SMALL.experts))
    for index, third in enumerate(np.split(logits, 3)):
        third[..., 2 * index : 2 * index + 2] += 4
    return logits


def test_the_simulated_cache_beats_fixed_places():
    fixed, cached = (simulate(policy, drifting_logits(600, 1), 2, 0.25) for policy in (FIXED, CACHE))
    assert fixed.hit_rate < 0.05 and cached.hit_rate > 0.6
    assert all(machine.time(cached) < machine.time(fixed) / 2 for machine in MACHINES.values())


def test_even_routing_moves_nothing(target):
    with captured_log():
        split, fixed = Split(target, SMALL, "0.5"), Split(target, SMALL, "0.5", expert_cache="0")
        # Each expert has two routes in every eight steps.
        steps = [split.feeds(1, (step % 8, (step + 3) % 8)) for step in range(48)]
        assert split.misses(*steps, split.feeds(3, (6, 7))) == fixed.misses(*steps) == 48, "an expert has moved"


def test_a_shared_expert_stays_on_the_gpu(target):
    net = Net(F16)
    log = check_logged(
        target, net.returning(*shared(net, rows=30, gate="sigmoid")), host_experts="0.75", stream_tokens="99"
    )
    assert "cache=true" in log, log


@pytest.mark.targets("mock-ep")
@pytest.mark.alone(NIBBLE_MOCK_FAULTY_TWIN="1")
def test_a_gpu_with_other_bits_gets_no_cache_and_a_warning(target):
    with captured_log() as log:
        split = Split(target, SMALL, "0.5")
        split.favour((0, 1))
        assert split.misses(split.feeds(5, (0, 1))) == 10, "experts have moved"
    assert log.text.count(WARNING) == 1, log.text
    Trial(Case(SMALL, (3,), options={"host_experts": "0.5"})).check(target)
