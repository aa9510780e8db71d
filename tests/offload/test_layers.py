"""Mixtures with some or all of their experts on the host, computed there and streamed."""

import zlib
from dataclasses import replace

import numpy as np
import pytest

from onnxruntime_ep_nibble._log import VERBOSE, captured_log
from onnxruntime_ep_nibble.nodes.layers import BF16, F16, F32, Experts
from onnxruntime_ep_nibble.nodes.reference import tolerance
from tests.decoder.net import Net, check_logged
from tests.decoder.test_mixture_fusion import beside, shared, sigmoid_routed
from tests.ops.cases import CASES, Case
from tests.ops.checks import Trial, assert_close, run
from tests.stress.test_concurrency import Job, rounds, together

pytestmark = pytest.mark.targets("cuda-ep", "mock-ep")

NEVER = str(10**6)
MIXTURES = [
    name
    for name, case in CASES.items()
    if isinstance(case.layer, Experts) and not case.fed_weights and case.options.get("accuracy_level") != "1"
]


def outputs_of(target, trial, share, stream_tokens):
    """Of each of the trial's runs. A second run of each must give the same bits."""
    options = trial.case.options | {"host_experts": share, "stream_tokens": stream_tokens}
    with captured_log() as log:
        session = target.session(trial.model, options, config=trial.case.config, log_level=VERBOSE)
        first, second = ([run(target, session, trial.node, f, trial.case.skew) for f in trial.runs] for _ in range(2))
        del session
    assert f"experts on the host, {'computed there' if stream_tokens == NEVER else 'streamed'}" in log.text, log.text
    assert [each.tobytes() for each in first] == [each.tobytes() for each in second], "the bits do not repeat"
    return first


@pytest.mark.parametrize("stream_tokens", [NEVER, "1"], ids=["computed", "streamed"])
@pytest.mark.parametrize("name", MIXTURES)
def test_every_case_matches_the_reference(target, name, stream_tokens):
    case, shares = CASES[name], ["0.6", "1"]
    if target.backend == "mock":  # It is slow, so it takes one share, and no long run but a case's first.
        case = replace(case, rows=[rows for at, rows in enumerate(case.rows) if at == 0 or np.prod(rows) <= 20])
        shares = [shares[zlib.crc32(name.encode()) % 4 == 0]]
    trial, judged = Trial(case), slice(case.unspecified_rows, None)
    is_rounded = case.options.get("accuracy_level") == "4" and stream_tokens == NEVER
    bound = 0.0 if case.exact else tolerance(case.layer.dtype, on_gpu=True, int8_activations=is_rounded)
    for share in shares:
        for found, expected in zip(outputs_of(target, trial, share, stream_tokens), trial.answers, strict=True):
            assert_close(found[judged], expected[judged], bound, f"a share of {share} at {expected.shape}")


@pytest.mark.parametrize("bits", [4, 8, None])
def test_streaming_gives_the_same_bits_for_any_share(target, bits):
    trial = Trial(Case(Experts(experts=11, top_k=3, bits=bits, bias=True), (1, 50)))
    results = [[each.tobytes() for each in outputs_of(target, trial, share, "1")] for share in ("0.1", "0.7", "1")]
    assert results[0] == results[1] == results[2], "the bits depend on the share"


def test_more_answers_than_one_request_holds(target):
    """A token's are 2 MiB here."""
    trial = Trial(Case(Experts(hidden=8192, inter=16, experts=64, top_k=64, block=16), (17,)))
    assert_close(outputs_of(target, trial, "1", NEVER)[0], trial.answers[0], tolerance(F16, on_gpu=True))


@pytest.mark.parametrize("share", ["0.5", "1"])
@pytest.mark.parametrize(
    ("fill", "settings", "dtype"),
    [
        (shared, {"rows": 1, "gate": "sigmoid"}, F16),
        (shared, {"rows": 3, "width": 96, "factors": (2.5, -0.5), "activation": "geglu"}, F32),
        (shared, {"rows": 30, "gate": "sigmoid", "factors": (2.5, 1)}, BF16),
        (sigmoid_routed, {"with_nan": True}, F16),
        (sigmoid_routed, {"rows": 30}, F32),
        (beside, {}, F16),
    ],
)
def test_a_fused_mixture(target, fill, settings, dtype, share):
    net = Net(dtype)
    log = check_logged(target, net.returning(*fill(net, **settings)), host_experts=share, stream_tokens="8")
    assert "experts on the host, " in log, log


def test_threads_that_compute_and_stream_at_once_get_their_own_bits(target):
    layer = Experts(hidden=128, inter=64, experts=16, top_k=4)
    job = Job(target, Case(layer, (1, 2, 5, 17, 40, 0), options={"host_experts": "0.7", "stream_tokens": "8"}))
    sessions = [job.open(), job.open()]
    together(lambda rng: [job.repeat(sessions[rng.integers(2)], rng) for _ in range(rounds(target))])
