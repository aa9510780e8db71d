class ModelError(Exception):
    """A fault in a checkpoint, an exported folder or a request. The message names the cause."""
