"""ONNX Runtime's session options mean what they mean without Nibble."""

import numpy as np
import onnxruntime as ort
import pytest
from onnx import numpy_helper

from onnxruntime_ep_nibble.nodes.layers import F32

from .net import Net
from .test_regions import WIDTH, block

on_providers = pytest.mark.targets("cpu-ep", "cuda-ep", "mock-ep")


def session_of(target, model, settings, **options):
    settings.log_severity_level = 3
    settings.add_provider_for_devices([target.device()], options)
    return ort.InferenceSession(model, settings, enable_fallback=False)


def judge(target, net, session, feeds=None):
    found = session.run(None, net.feeds | (feeds or {}))
    net.judge(target, net.feeds, dict(zip(net.outputs, found, strict=True)))


def replace_initializer(net, index):
    """Changes one in the net, which is the reference, and returns its name and its new value."""
    tensor = net.proto.initializer[index]
    old = numpy_helper.to_array(tensor)
    new = np.array(np.flip(old) if old.ndim else -old, order="C")
    tensor.CopyFrom(numpy_helper.from_array(new, tensor.name))
    return tensor.name, new


FLOAT_OR_CODES = [index for index, each in enumerate(block(Net()).proto.initializer) if each.data_type != each.INT64]


@on_providers
@pytest.mark.parametrize("how", ["add_initializer", "add_external_initializers"])
@pytest.mark.parametrize("index", FLOAT_OR_CODES)
def test_a_replaced_initializer_is_the_one_that_counts(target, index, how):
    net, settings = block(Net()), ort.SessionOptions()
    stored = net.proto.initializer[index]
    if how == "add_external_initializers":
        values = stored.raw_data
        stored.ClearField("raw_data")
        stored.data_location = stored.EXTERNAL
        stored.external_data.add(key="location", value="absent.data")
        model = net.model()
        stored.CopyFrom(type(stored)(name=stored.name, dims=stored.dims, data_type=stored.data_type, raw_data=values))
    else:
        model = net.model()
    name, new = replace_initializer(net, index)
    value = ort.OrtValue.ortvalue_from_numpy(new)
    getattr(settings, how)(*((name, value) if how == "add_initializer" else ([name], [value])))
    judge(target, net, session_of(target, model, settings))


@on_providers
@pytest.mark.parametrize("index", FLOAT_OR_CODES)
def test_an_initializer_that_is_also_an_input_may_be_fed(target, index):
    net = block(Net())
    stored = net.proto.initializer[index]
    net._graph.input(stored.name, numpy_helper.to_array(stored), fixed_axes=len(stored.dims))
    session = session_of(target, net.model(), ort.SessionOptions())
    judge(target, net, session)
    judge(target, net, session, dict([replace_initializer(net, index)]))


SETTINGS = {
    "no optimizers": {"graph_optimization_level": ort.GraphOptimizationLevel.ORT_DISABLE_ALL},
    "basic optimizers": {"graph_optimization_level": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC},
    "parallel": {"execution_mode": ort.ExecutionMode.ORT_PARALLEL},
    "by priority": {"execution_order": ort.ExecutionOrder.PRIORITY_BASED},
    "no arena": {"enable_cpu_mem_arena": False},
    "no memory pattern": {"enable_mem_pattern": False},
    "no memory reuse": {"enable_mem_reuse": False},
    "deterministic": {"use_deterministic_compute": True},
}
ENTRIES = [
    "session.disable_prepacking",
    "session.use_device_allocator_for_initializers",
    "session.use_env_allocators",
    "session.set_denormal_as_zero",
    "session.strict_shape_type_inference",
    "session.use_ort_model_bytes_directly",
    "ep.share_ep_contexts",
]


@on_providers
@pytest.mark.parametrize("case", [*SETTINGS, *ENTRIES])
def test_a_setting_leaves_the_answer(target, case):
    net, settings = block(Net()), ort.SessionOptions()
    for name, value in SETTINGS.get(case, {}).items():
        setattr(settings, name, value)
    if case in ENTRIES:
        settings.add_session_config_entry(case, "1")
    session = session_of(target, net.model(), settings)
    for _ in range(3):
        judge(target, net, session)


@on_providers
@pytest.mark.parametrize("how", ["ep.context_enable", "optimized_model_filepath"])
def test_a_session_that_saves_its_model_runs_and_so_does_the_saved_model(target, how, tmp_path):
    net, settings, saved, options = block(Net()), ort.SessionOptions(), tmp_path / "saved.onnx", {}
    if how == "ep.context_enable":
        settings.add_session_config_entry(how, "1")
        settings.add_session_config_entry("ep.context_file_path", str(saved))
    else:
        settings.optimized_model_filepath = str(saved)
        options = {"operators": "quantized"}  # ONNX Runtime refuses to save a region.
    judge(target, net, session_of(target, net.model(), settings, **options))
    if saved.exists():  # ONNX Runtime writes no context model for a session that has compiled nothing.
        judge(target, net, session_of(target, saved, ort.SessionOptions()))


@on_providers
@pytest.mark.parametrize("where", ["attribute", "option"])
def test_level_1_keeps_every_bit_of_f32(target, where):
    net = Net(F32)
    attributes, options = ({"accuracy_level": 1}, {}) if where == "attribute" else ({}, {"accuracy_level": "1"})
    x = net.op("Add", net.dense(net.input(5, WIDTH), WIDTH, WIDTH, attributes=attributes), net.weight(WIDTH))
    net.returning(net.op("MatMul", x, net.weight(WIDTH, 9)) if options else x)
    (found,) = session_of(target, net.model(), ort.SessionOptions(), **options).run(None, net.feeds)
    ((_, expected),) = net.expected(net.feeds).values()
    np.testing.assert_allclose(found, expected, 0, 2e-6 * np.abs(expected).max())
