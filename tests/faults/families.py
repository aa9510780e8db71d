"""Sends a case through every family of kernels."""

from dataclasses import replace

from onnxruntime_ep_nibble.nodes.layers import Dense, Experts

from ..ops.cases import LEVEL4
from ..ops.checks import Trial

# One token, a few, and more than a tile of any height holds: kernels differ by these too.
ROWS = (1, 2, 17, 300)
DENSE = Dense(n=64, k=64)
EXPERTS = Experts(hidden=64, inter=64, experts=4)


def variants(target, trial):
    """All that can run the trial. A stand-in for a GPU is slow, and gets one of each family."""
    names = trial.variants(target)
    assert names, "the device lists no variant for this operator"
    if target.backend in ("cpu", "cuda"):
        return names
    return list({name.partition("_")[0]: name for name in names}.values())


def trials(case):
    """With float activations and, for quantized weights, with int8 ones."""
    yield Trial(case)
    if case.layer.bits:
        yield Trial(replace(case, options=case.options | LEVEL4, exact=False))


def check_every_family(target, case):
    for trial in trials(case):
        for variant in variants(target, trial):
            trial.check(target, variant)
