"""`python -m tests.versions.smoke VERSION TARGET...` checks each operator in the ONNX Runtime that it imports."""

import sys

import numpy as np
import onnxruntime as ort
import pytest

import onnxruntime_ep_nibble as nibble
from onnxruntime_ep_nibble._runtime import ort_release
from onnxruntime_ep_nibble.nodes.layers import BF16, F32, MXFP4, NVFP4, Dense, Experts

from ..ops.cases import GPT_OSS, LEVEL4, Case
from ..ops.checks import NODE_NAME, ORT_ERRORS, Trial, model_of
from ..ops.dequantized import Products
from ..ops.test_dequantized import FORMS
from ..ops.test_other_models import check_plain_model
from ..targets import Target

# The oldest schema lacks this attribute.
UNMARKED = {"weights_prepacked": None}
CASES = [
    Case(Dense(zeros=True, bias=True)),
    Case(Dense(dtype=F32), options=LEVEL4),
    Case(Dense(dtype=BF16), fed_weights=True),
    Case(Experts(bias=True, attributes=GPT_OSS | UNMARKED)),
    Case(Experts(dtype=F32, bits=8, attributes=UNMARKED), config={"session.disable_prepacking": "1"}),
    Case(Experts(bits=None, activation="relu")),
]
# Older schemas lack these formats.
FROM_1_32 = [Case(Experts(**MXFP4)), Case(Experts(dtype=F32, **MXFP4)), Case(Experts(**NVFP4))]


class HostFed(Target):
    """The oldest releases' Python cannot allocate on a plugin's device, so ORT copies the tensors there and back."""

    memory = Target("cpu", "ep").memory


def check(target):
    for case in CASES + (FROM_1_32 if ort_release() >= (1, 32) else []):
        Trial(case).check(target)
    layer, rng = Experts(experts=2, top_k=3, attributes=UNMARKED), np.random.default_rng(0)
    with pytest.raises(ORT_ERRORS, match=f"{NODE_NAME}.*attribute k"):
        target.session(model_of(layer.node(rng), layer.feeds(rng, 1)))
    if target.route == "ep":
        for form in FORMS.values():
            net = Products()
            assert not net.returning(net.times(form(net, zeros=True))).check(target)
        model = model_of(Dense().node(rng), Dense().feeds(rng, 1))
        assert nibble.session(model, target.kind).get_providers()[0] == target.device().ep_name


def register(route):
    """As a user's first call does, so that a refusal is this route's own."""
    if route == "ep":
        nibble._devices()
    else:
        ort.SessionOptions().register_custom_ops_library(nibble.get_library_path())


def main(version, *targets):
    assert ort.__version__ == version, f"this is ONNX Runtime {ort.__version__}"
    for name in targets:
        target = HostFed(*name.split("-"))
        register(target.route)
        check(target)
        check_plain_model(target, "Gelu", 17)
        print(name)


if __name__ == "__main__":
    main(*sys.argv[1:])
