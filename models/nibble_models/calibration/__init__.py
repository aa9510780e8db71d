"""Rounds an export's 4-bit matrices again, knowing what they multiply as the model reads and writes some text."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
from tqdm import tqdm

from ..chat import Chat
from ..errors import ModelError
from ..jobs import run_all
from .recording import OpenSession, Recorder, Recording, plain_session
from .sites import Dense, Routed

_PIECES, _CHARACTERS_PER_PIECE, _TOKENS_PER_PIECE = 48, 2048, 512
# From random first tokens a model writes of all that it knows. That keeps a narrow text from costing it the rest.
_ROUNDS, _SEQUENCES, _TOKENS_PER_SEQUENCE = 2, 32, 192


@dataclass(frozen=True)
class Calibration:
    text: str
    open_session: OpenSession = plain_session

    def __post_init__(self) -> None:
        if not self.text.strip():
            raise ModelError("the text to calibrate on is empty")

    def run(self, folder: Path, sites: Sequence[Dense | Routed], context_length: int) -> None:
        """`folder` has the tokenizer and a whole export, whose weights the sites overwrite."""
        chat, length = Chat(folder), min(_TOKENS_PER_SEQUENCE, context_length)
        limit = min(_TOKENS_PER_PIECE, context_length)
        pieces = [tokens[:limit] for tokens in map(chat.encode_text, _pieces(self.text)) if tokens]
        total = sum(map(len, pieces)) + _ROUNDS * _SEQUENCES * length
        widths = {name: width for site in sites for name, width in site.needs.items()}
        with TemporaryFile(dir=folder) as file:
            recording = Recording(widths, total, file)
            with tqdm(desc="Reading", total=total, unit=" tokens", disable=None, leave=False) as progress:
                recorder, random = Recorder(folder, self.open_session, recording), np.random.default_rng(0)
                for tokens in pieces:
                    recorder.read(np.array([tokens], np.int64))
                    progress.update(len(tokens))
                for _ in range(_ROUNDS):
                    _write_freely(recorder, chat, length, random)
                    progress.update(_SEQUENCES * length)
            del recorder  # It has the weights file mapped.
            samples = recording.samples()
            run_all([job for site in sites for job in site.jobs(samples)], "Calibrating")


def _pieces(text: str) -> list[str]:
    """Of a long text, some from all over it."""
    starts = range(0, len(text), max(_CHARACTERS_PER_PIECE, -(-len(text) // _PIECES)))
    return [text[start : start + _CHARACTERS_PER_PIECE] for start in starts]


def _write_freely(recorder: Recorder, chat: Chat, length: int, random: np.random.Generator) -> None:
    # Low ids are the more common tokens.
    firsts = (random.random(_SEQUENCES) ** 2 * chat.tokenizer.get_vocab_size(with_added_tokens=False)).astype(int)
    tokens = np.array([[*chat.encode_text("")[:1], first][:length] for first in firsts], np.int64)
    state, done = None, 0
    while done < length:
        logits, state = recorder.read(tokens, state, done)
        done += tokens.shape[1]
        sums = np.exp(logits - logits.max(axis=1, keepdims=True)).cumsum(axis=1)
        tokens = (sums < sums[:, -1:] * random.random((_SEQUENCES, 1), np.float32)).sum(axis=1, keepdims=True)
