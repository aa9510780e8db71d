from tests.engine.conftest import large_exports
from tests.models.conftest import checkpoint, default_export, exported

__all__ = ["checkpoint", "default_export", "exported", "large_exports"]
