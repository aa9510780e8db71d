"""Both routes work from the oldest supported release to the newest, and say why not before it."""

import pytest

from ..product.command import output
from .releases import GPU_BUILD, MIDDLE, NEWEST, OLDEST, TOO_OLD, resolve, smoke

ROUTES = ["cpu-custom_op", "cpu-ep"]


@pytest.mark.parametrize("release", [OLDEST, MIDDLE, NEWEST])
def test_both_routes_run(release):
    assert output(smoke(resolve(release), *ROUTES)).split() == ROUTES


def test_the_custom_ops_run_in_the_gpu_build():
    """There our schemas replace ONNX Runtime's, on its CPU provider too."""
    assert output(smoke(GPU_BUILD, "cpu-custom_op", package="onnxruntime-gpu")).split() == ["cpu-custom_op"]


@pytest.mark.parametrize("route", ROUTES)
def test_an_older_release_gets_an_error_that_names_both_versions(route):
    done = smoke(TOO_OLD, route)
    assert done.returncode == 1, done.stderr
    assert f"Nibble needs ONNX Runtime 1.24 or newer, but this is {TOO_OLD}" in done.stderr
