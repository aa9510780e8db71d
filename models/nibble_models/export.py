"""Turns a checkpoint folder into an ONNX folder."""

from collections.abc import Callable
from pathlib import Path

from .architecture import Architecture
from .builder import write_decoder
from .chat import TOKENIZER_FILES, Chat
from .checkpoint import Checkpoint
from .config import Config
from .errors import ModelError
from .files import new_folder, read_json, read_text
from .folder import write_descriptions
from .granite import GraniteMoe

# By the `model_type` of config.json.
_ARCHITECTURES: dict[str, Callable[[Config, Checkpoint], Architecture]] = {"granitemoe": GraniteMoe}


def export(source: Path, destination: Path) -> None:
    """Creates `destination`, whole or not at all."""
    config = Config.read(source / "config.json")
    model_type = supported_type(config)
    checkpoint = Checkpoint(source)
    model = _ARCHITECTURES[model_type](config, checkpoint)
    tokens = _special_tokens(config)
    Chat(source)  # A broken tokenizer should fail now, not when the export is first run.
    try:
        with new_folder(destination) as folder:
            for name in TOKENIZER_FILES:
                if (source / name).exists():
                    # Through text, since other readers of these files refuse a byte-order mark.
                    (folder / name).write_text(read_text(source / name), encoding="utf-8")
            write_decoder(model, folder)
            checkpoint.require_all_used()
            write_descriptions(folder, model.settings, model_type, tokens)
    except OSError as error:
        raise ModelError(f"cannot export to {destination}: {error}") from error


def supported_type(config: Config) -> str:
    model_type = str(config.values.get("model_type"))
    if model_type not in _ARCHITECTURES:
        raise ModelError(f"{config.path}: cannot export model_type {model_type}, only {', '.join(_ARCHITECTURES)}")
    return model_type


def _special_tokens(config: Config) -> dict[str, int | list[int]]:
    """The ids that onnxruntime-genai asks for. generation_config.json overrides config.json, as in transformers."""
    generation = config.path.with_name("generation_config.json")
    if generation.exists():
        overrides = {key: value for key, value in read_json(generation).items() if value is not None}
        config = Config(generation, config.values | overrides)
    stops = config.token_ids("eos_token_id")
    tokens: dict[str, int | list[int]] = {"eos_token_id": stops}
    for key in ("bos_token_id", "pad_token_id"):
        tokens[key] = (stops if config.values.get(key) is None else config.token_ids(key))[0]
    return tokens
