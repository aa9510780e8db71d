"""What the two runners have in common: a session of an adapted graph, and the logits that it writes."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from onnxruntime import InferenceSession, RunOptions

from nibble_models.errors import ModelError
from nibble_models.folder import Folder

from .memory import Buffer, float_type, places
from .step import Runner

if TYPE_CHECKING:
    from .placing import Agreement

BLOCK_SIZE = 64


class SessionRunner(Runner):
    """It decides nothing: the scheduler says which steps to run."""

    options: RunOptions
    agreement: "Agreement | None" = None  # On an NVIDIA GPU, what is where.

    def __init__(self, session: InferenceSession, folder: Folder, known_inputs: Collection[str]) -> None:
        self.session, self.folder = session, folder
        self.inputs = {value.name: value for value in session.get_inputs()}
        if unknown := sorted(self.inputs.keys() - {*known_inputs, *(names.past for names in folder.states)}):
            raise ModelError(f"{folder.graph} has inputs that Nibble cannot fill: {', '.join(unknown)}")
        self.places = places(session)
        self.place = self.places[folder.logits_output]
        logits = next(value for value in session.get_outputs() if value.name == folder.logits_output)
        self._logits_axes, self._logits_type = len(logits.shape), float_type(logits)
        self._vocabulary: int = logits.shape[-1] if isinstance(logits.shape[-1], int) else folder.vocab_size

    def _new_logits(self, rows: int) -> Buffer:
        return Buffer(self.place, self._logits_type, [rows, self._vocabulary])

    def _logits_shape(self, rows: int) -> list[int]:
        """As the graph has it."""
        return [1, rows, self._vocabulary][-self._logits_axes :]
