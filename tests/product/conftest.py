from tests.models.conftest import checkpoint, default_export, exported

__all__ = ["checkpoint", "default_export", "exported"]
