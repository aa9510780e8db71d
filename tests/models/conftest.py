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
