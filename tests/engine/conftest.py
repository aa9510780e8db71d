import tarfile
from pathlib import Path

import pytest

from nibble_models.export import export
from tests.models import families, saved, tiny
from tests.models.conftest import checkpoint, default_export, exported

from . import large

__all__ = ["checkpoint", "default_export", "exported"]


@pytest.fixture(scope="session")
def windowed(tmp_path_factory):
    """An f32 export of gpt-oss's layout, whose first layer has a short window. Tests must not change it."""
    root, config = tmp_path_factory.mktemp("windowed"), families.CONFIGS["gpt_oss_floats"]
    config = config | {"max_position_embeddings": 700, "num_experts_per_tok": tiny.EXPERTS}
    export(
        tiny.write_checkpoint(root / "checkpoint", families.tensors_of(config), config), root / "out", float_type="f32"
    )
    return root / "out"


@pytest.fixture(scope="session")
def kinds(exported, windowed, tmp_path_factory):
    """An f32 export for each way of remembering earlier tokens. Tests must not change them."""
    folders = {"plain": exported, "window": windowed}
    for kind, name in (("recurrent", "qwen3_5_moe_tiny"), ("latent", "glm4_moe_lite_tiny")):
        root = tmp_path_factory.mktemp(kind)
        export(saved.write_checkpoint(root / "checkpoint", name), root / "out", float_type="f32")
        folders[kind] = root / "out"
    return folders


@pytest.fixture(scope="session")
def genai_exports(tmp_path_factory):
    """The folders FAMILY-FORM that write_genai_exports.py has made. Tests must not change them."""
    root = tmp_path_factory.mktemp("genai")
    with tarfile.open(Path(__file__).with_name("genai_exports.tar.xz")) as archive:
        archive.extractall(root, filter="data")
    return root


@pytest.fixture(scope="session")
def large_exports(tmp_path_factory):
    """By family, an export that is nearly all experts. Tests must not change them."""
    return {family: large.write_many_experts(family, tmp_path_factory.mktemp(family)) for family in large.FAMILIES}
