"""Opens a GGUF file as a checkpoint."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..config import Config
from ..errors import ModelError
from ..families import family_of
from ..recipes import Choice
from ..source import Source
from .architectures import ARCHITECTURES
from .header import read_header
from .settings import Settings
from .tensors import GgufWeights
from .vocabulary import Vocabulary

_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {
    x: x for x in ("top_k", "top_p", "min_p")
}


def open_gguf(path: Path, files: ExitStack, choice: Choice) -> Source:
    """It can be read until `files` closes."""
    header = read_header(path, files)
    name = architecture_of(header.metadata)
    settings, vocabulary = Settings(header, name), Vocabulary(header.metadata)
    config = Config(header.metadata.path, ARCHITECTURES[name].config(settings) | _of_tokens(settings, vocabulary))
    settings.require_all_read()
    model = family_of(config).decoder(config)
    weights = GgufWeights(settings, ARCHITECTURES[name], config, choice)
    if vocabulary.guesses_words:
        weights.conversions.note(f"{path.name} has no tokenizer.ggml.pre, so its prompts may not be cut as in training")

    def tokenizer_folder() -> Path:
        vocabulary.write(folder := Path(files.enter_context(TemporaryDirectory())))
        return folder

    return Source(config, None, model, weights, tokenizer_folder, {})


def architecture_of(metadata: Config) -> str:
    """Raises unless it can be exported."""
    metadata.require("general.type", "model")
    if (name := str(metadata.values.get("general.architecture"))) not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise ModelError(f"{metadata.path}: cannot export general.architecture {name!r:.80}, only {known}")
    return name


def _of_tokens(settings: Settings, vocabulary: Vocabulary) -> dict[str, Any]:
    if settings.count("vocab_size", size := len(vocabulary.tokens)) != size:
        raise settings.wrong("vocab_size", f"the number of tokens, {size}")
    ids = {"bos_token_id": vocabulary.bos, "eos_token_id": vocabulary.end_ids, "pad_token_id": vocabulary.pad}
    sampling = {own: settings.header.metadata.values.get(f"general.sampling.{key}") for key, own in _SAMPLING.items()}
    return {"vocab_size": size, **ids, **sampling}
