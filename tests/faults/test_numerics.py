"""Faults of range, of values that are not finite, and of rounding that depends on timing."""

from dataclasses import replace

import numpy as np
import pytest

from onnxruntime_ep_nibble.nodes.layers import BF16, F32, MXFP4, Dense, Experts

from ..ops.cases import Case
from ..ops.checks import run
from ..ops.edits import change, fill, put
from .families import EXPERTS, ROWS, check_every_family, trials, variants


def one_huge_expert(tensors):
    """Expert 0 yields 64 * 16 * 7 * 16 = 114688, and expert 1 zero. Each has half the weight."""
    fill(fc1_experts_weights=0x88, fc1_experts_bias=16, fc2_scales=16, fc2_experts_bias=0, router_probs=0)(tensors)
    change(fc2_experts_weights=put((0, 0xFF), (1, 0x88)))(tensors)


def one_huge_unquantized_expert(tensors):
    fill(fc1_experts_weights=0, fc1_experts_bias=16, fc2_experts_bias=0, router_probs=0)(tensors)
    change(fc2_experts_weights=put((0, 7 * 16), (1, 0)))(tensors)


@pytest.mark.parametrize(("bits", "edit"), [(4, one_huge_expert), (None, one_huge_unquantized_expert)])
def test_expert_output_overflows_before_its_router_weight(target, bits, edit):
    """One expert's result is past f16's range, and its share of the output is not."""
    layer = replace(EXPERTS, experts=2, bits=bits, activation="relu", bias=True)
    check_every_family(target, Case(layer, ROWS, edit, exact=True))


def opposite_halves(codes):
    """Weights of +7 along the first half of a channel, and -7 along the second."""
    rows = codes.reshape(-1, 2, 1024)
    rows[:, 0], rows[:, 1] = 0xFF, 0x11
    return rows.reshape(codes.shape)


@pytest.mark.parametrize(
    "layer",
    [Dense(n=16, k=4096), Experts(hidden=4096, inter=32, experts=2, activation="identity")],
    ids=["dense", "experts"],
)
def test_f16_accumulator_overflows(target, layer):
    """Five products pass f16's range, and all of them sum to exactly 0. 254 survives the rounding to int8."""

    def edit(tensors):
        fill(A=254, input=254, scales=8, fc1_scales=8)(tensors)
        change(B=opposite_halves, fc1_experts_weights=opposite_halves)(tensors)

    check_every_family(target, Case(layer, (1, 2, 17, 70), edit, exact=True))


@pytest.mark.parametrize("normalize", [0, 1])
@pytest.mark.parametrize("bits", [4, None])
def test_router_logits_that_are_not_finite(target, bits, normalize):
    """Padding rows bring such logits. They must send no index astray, and leave the other rows' bits alone."""
    layer = replace(EXPERTS, bits=bits, attributes={"normalize_routing_weights": normalize})
    odd_rows = put((0, -np.inf), (1, np.inf), (np.s_[2, 0], np.inf), (3, np.nan), (4, 1))
    case = Case(layer, (6, 17, 300), change(router_probs=odd_rows), unspecified_rows=3)
    check_every_family(target, case)
    for trial in trials(replace(case, edit=change())):
        for variant in variants(target, trial):
            session = target.session(trial.model, trial.case.options | {"variant": variant})
            for clean in trial.runs[:2]:
                spoiled = clean | {"router_probs": odd_rows(clean["router_probs"].copy())}
                first, second = (run(target, session, trial.node, feeds)[5:] for feeds in (clean, spoiled))
                assert first.tobytes() == second.tobytes(), f"{variant}: an ordinary row changed"


def check_repeats(target, layer, rows, repeats):
    """On two sessions with different numbers of threads, and with other values left in the scratch between runs."""
    for trial in trials(Case(layer, (rows, 9))):
        for variant in variants(target, trial):
            results = set()
            for threads in (1, 5):
                options, config = trial.case.options | {"variant": variant}, {"session.intra_op.allow_spinning": "0"}
                session = target.session(trial.model, options, config=config, threads=threads)
                for _ in range(repeats):
                    output, _ = (run(target, session, trial.node, feeds) for feeds in trial.runs)
                    results.add(output.tobytes())
            assert np.isfinite(output.astype(F32)).all(), f"{variant}: the output is not finite"
            assert len(results) == 1, f"{variant}: {len(results)} different results"


REPEATED = {
    "dense": Dense(n=96, k=1024),
    "experts": Experts(hidden=128, inter=64, experts=16, top_k=4, dtype=BF16),
    "experts-f32": Experts(hidden=128, inter=64, experts=16, top_k=4, dtype=F32),
    "mxfp4": Experts(hidden=128, inter=64, experts=16, top_k=4, **MXFP4),
    "unquantized": Experts(hidden=128, inter=64, experts=16, top_k=4, bits=None),
}


@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize("layer", REPEATED)
def test_results_differ_from_run_to_run(target, layer, rows):
    """As they do where atomics order an expert's tokens, or add up the parts of a split depth."""
    check_repeats(target, REPEATED[layer], rows, {"cpu": 3, "cuda": 10}.get(target.backend, 1))


@pytest.mark.large
@pytest.mark.targets("cpu-ep", "cuda-ep")
@pytest.mark.parametrize("rows", [1, 2048])
def test_results_differ_from_run_to_run_at_a_model_s_size(target, rows):
    check_repeats(target, Experts(hidden=1024, inter=512, experts=16, top_k=4, dtype=BF16), rows, 10)
