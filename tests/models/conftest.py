import pytest

from nibble_models.export import export

from . import tiny


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """The tiny checkpoint's export. Tests must not change it."""
    root = tmp_path_factory.mktemp("tiny")
    export(tiny.write_checkpoint(root / "checkpoint"), root / "export")
    return root / "export"


@pytest.fixture
def checkpoint(tmp_path):
    return tiny.write_checkpoint(tmp_path / "checkpoint")


@pytest.fixture
def float_activations(monkeypatch):
    """ONNX Runtime 1.32's CPU provider would otherwise round the activations of int8 experts to int8."""
    monkeypatch.setenv("ORT_QMOE_CPU_QNBIT_GEMM", "0")
