"""Turns a checkpoint folder into an ONNX folder."""

from contextlib import ExitStack
from pathlib import Path

from .builder import write_decoder
from .chat import TOKENIZER_FILES, Chat
from .checkpoint import Checkpoint
from .config import Config
from .descriptions import write_descriptions
from .errors import ModelError
from .families import FAMILIES
from .files import new_folder, read_json, read_text, require_vacant
from .folder import FORMAT_VERSION, GENAI_FILE, RECORD_FILE
from .packed import read_packing
from .quantize import BITS, BLOCK_SIZE
from .weights import Weights

# Raise it when the same checkpoint and options would give another export, so that cached ones are made again.
RECIPE = 3


def export(
    source: Path, destination: Path, *, bits: int = BITS, native_mxfp4: bool = False, overwrite: bool = False
) -> None:
    """Creates the folder `destination` from the checkpoint folder `source`, whole or not at all.

    Float matrices are rounded to `bits` bits, 4 or 8; quantized ones keep their values. MXFP4 experts are stored as
    int8, or with `native_mxfp4` as QMoE's `quant_type=fp4`. `overwrite` replaces an earlier export once the new one is
    complete. Raises `ModelError` for a fault in the checkpoint, the request or the disk.
    """
    if bits not in (4, 8):
        raise ModelError(f"cannot export to {bits} bits, only 4 or 8")
    try:
        require_destination(destination, overwrite)
        if source.resolve().is_relative_to(destination.resolve()):
            raise ModelError(f"{destination} holds the checkpoint: choose another folder")
        config = Config.read(source / "config.json")
        model_type = supported_type(config)
        settings, packing, tokens = FAMILIES[model_type](config), read_packing(config), _special_tokens(config)
        with ExitStack() as files:
            checkpoint = Checkpoint(source, files)
            if native_mxfp4 and "model.layers.0.mlp.experts.gate_up_proj_blocks" not in checkpoint:
                raise ModelError(f"{source} has no MXFP4 experts to keep in their native form")
            Chat(source)  # A broken tokenizer should fail now, not when the export is first run.
            with new_folder(destination, replace=overwrite) as folder:
                _copy_tokenizer(source, folder)
                write_decoder(Weights(checkpoint, settings, packing, bits), folder, native_mxfp4)
                checkpoint.require_all_used()
                options = {"bits": bits, "block_size": BLOCK_SIZE, "native_mxfp4": native_mxfp4}
                write_descriptions(folder, settings, tokens, {"recipe": RECIPE, "model_type": model_type, **options})
    except (OSError, MemoryError) as error:
        raise ModelError(f"cannot export to {destination}: {str(error) or 'out of memory'}") from error


def require_destination(destination: Path, overwrite: bool = False) -> None:
    """Raises what `export` would about its destination, for a caller with a download to do first."""
    if not overwrite:
        require_vacant(destination)
    elif not any((destination / name).is_file() for name in (RECORD_FILE, GENAI_FILE)):
        try:
            require_vacant(destination)
        except ModelError:
            raise ModelError(f"{destination} is not an exported model, and only those are overwritten") from None


def is_current(folder: Path) -> bool:
    """Whether `folder` was made as `export` makes one today, with its default options."""
    try:
        record = read_json(folder / RECORD_FILE)
    except ModelError:
        return False
    expected = {"format_version": FORMAT_VERSION, "recipe": RECIPE, "bits": BITS, "native_mxfp4": False}
    return all(record.get(key) == value for key, value in expected.items())


def supported_type(config: Config) -> str:
    """The config's `model_type`. Raises if the config alone shows that it cannot be exported."""
    model_type = str(config.values.get("model_type"))
    if model_type not in FAMILIES:
        raise ModelError(f"{config.path}: cannot export model_type {model_type}, only {', '.join(FAMILIES)}")
    FAMILIES[model_type](config)
    read_packing(config)
    return model_type


def _copy_tokenizer(source: Path, folder: Path) -> None:
    for name in TOKENIZER_FILES:
        if (source / name).exists():
            # Through text, since other readers of these files refuse a byte-order mark.
            (folder / name).write_text(read_text(source / name), encoding="utf-8")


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
