"""The case list against the reference: with the planner's choice, and with each variant forced."""

import pytest

from .cases import CASES
from .checks import Trial

TILE_CASES = [name for name in CASES if name.startswith("tiles-")]


def check_every_variant(target, case):
    trial = Trial(CASES[case])
    variants, failures = trial.variants(target), []
    assert variants, "the device lists no variant for this operator"
    if target.backend == "mock":  # Its one GEMM knows a variant by its family and rows alone.
        variants = list({name.partition("x")[0]: name for name in variants}.values())
    for variant in variants:
        try:
            trial.check(target, variant)
        except AssertionError as failure:
            failures.append(str(failure).partition("\n")[0])
        except Exception as error:
            raise RuntimeError(f"{variant}: {error}") from error
    assert not failures, "\n".join([f"{len(failures)} of {len(variants)} variants fail:", *failures])


@pytest.mark.parametrize("case", CASES)
def test_planned(target, case):
    Trial(CASES[case]).check(target)


@pytest.mark.parametrize("case", TILE_CASES)
def test_forced_at_tile_edges(target, case):
    check_every_variant(target, case)


# The mock has one GEMM for all variants, and the emulator is slow. On a GPU the two routes share their kernels.
@pytest.mark.targets("cpu-ep", "cpu-custom_op", "cuda-ep", "xpu-ep")
@pytest.mark.parametrize("case", [name for name in CASES if name not in TILE_CASES])
def test_forced(target, case):
    check_every_variant(target, case)
