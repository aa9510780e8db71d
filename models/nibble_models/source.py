"""A checkpoint that is open for an export."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .architecture import Decoder
from .config import Config
from .families import family_of
from .folder_weights import open_weights
from .recipes import Choice
from .special_ids import GENERATION_FILE
from .tokenizer import CLASS_KEYS
from .weights import CheckpointWeights


@dataclass(frozen=True)
class Source:
    config: Config
    generation: Config | None  # Settings that override those of `config`.
    model: Decoder
    weights: CheckpointWeights
    tokenizer_folder: Callable[[], Path]
    class_hints: dict[str, Any]  # By which transformers chooses the tokenizer's class.


def open_folder(folder: Path, files: ExitStack, choice: Choice) -> Source:
    """Of safetensors. It can be read until `files` closes."""
    config = Config.read(folder / "config.json")
    family = family_of(config)
    model = family.decoder(config)
    generation = Config.read(folder / GENERATION_FILE) if (folder / GENERATION_FILE).exists() else None
    weights = open_weights(config, family, len(model.layers), files, choice)
    hints = {key: config.values[key] for key in CLASS_KEYS if config.has(key)}
    return Source(config, generation, model, weights, lambda: folder, hints)
