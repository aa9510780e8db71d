from tests.models.conftest import checkpoint, exported

__all__ = ["checkpoint", "exported"]
