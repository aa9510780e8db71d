class ModelError(Exception):
    """A fault in a checkpoint, an exported folder or a request. The message names the cause."""


class RangeError(ModelError):
    """A tensor does not fit the export's float type."""


class PromptError(ModelError, ValueError):
    """A prompt or its settings cannot be used. The model and the conversation are as they were."""
