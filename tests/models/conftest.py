from functools import cache

import pytest

from nibble_models.export import export

from . import tiny
from .callers import FAMILIES, Caller


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """The tiny checkpoint's export, in f32. Tests must not change it."""
    root = tmp_path_factory.mktemp("tiny")
    export(tiny.write_checkpoint(root / "checkpoint"), root / "export", float_type="f32")
    return root / "export"


@pytest.fixture(scope="session")
def default_export(exported):
    """The same with the default options."""
    export(exported.with_name("checkpoint"), exported.with_name("default"))
    return exported.with_name("default")


@pytest.fixture
def checkpoint(tmp_path):
    return tiny.write_checkpoint(tmp_path / "checkpoint")


@pytest.fixture
def float_activations(monkeypatch):
    """ONNX Runtime 1.32's CPU provider would otherwise round the activations of int8 experts to int8."""
    monkeypatch.setenv("ORT_QMOE_CPU_QNBIT_GEMM", "0")


@pytest.fixture(scope="session")
def caller_of(tmp_path_factory):
    """A family's markers are special tokens, other added tokens, or no tokens of their own."""

    @cache
    def make(name, markers="special"):
        family, folder = FAMILIES[name], tmp_path_factory.mktemp("caller")
        is_fixed = name in ("gpt-oss", "lfm2")  # These are known by their tokens.
        tokens = family.markers if markers != "split" or is_fixed else ()
        return Caller(folder, family.template, tokens, special=markers == "special" or name == "gpt-oss")

    return make
