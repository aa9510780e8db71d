class ModelError(Exception):
    """A fault in a checkpoint, an exported folder or a request. The message names the cause."""


class PromptError(ModelError):
    """One message cannot be answered. The model and the conversation are as they were."""
