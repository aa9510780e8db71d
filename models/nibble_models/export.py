"""Turns a checkpoint folder into an ONNX folder."""

from contextlib import ExitStack
from pathlib import Path

from .builder import write_decoder
from .chat import Chat
from .checkpoint import Checkpoint
from .config import Config
from .descriptions import write_descriptions
from .destination import new_export, require_destination
from .errors import ModelError
from .families import family_of
from .files import read_json
from .folder import FORMAT_VERSION, RECORD_FILE
from .packed import read_packing
from .quantize import BITS, BLOCK_SIZE
from .shards import find_shards
from .special_ids import read_special_ids
from .tokenizer import CLASS_KEYS, copy_tokenizer
from .weights import Weights

# Raise it when the same checkpoint and options would give another export, so that cached ones are made again.
RECIPE = 5


def export(
    source: Path, destination: Path, *, bits: int = BITS, native_mxfp4: bool = False, overwrite: bool = False
) -> None:
    """Creates the folder `destination` from the checkpoint folder `source`, whole or not at all.

    Float matrices are rounded to `bits` bits, 4 or 8; quantized ones keep their values. MXFP4 experts are stored as
    int8, or with `native_mxfp4` as QMoE's `quant_type=fp4`. `overwrite` replaces the files of an earlier export, once
    the new ones are complete. Raises `ModelError` for a fault in the checkpoint, the request or the disk.
    """
    if bits not in (4, 8):
        raise ModelError(f"cannot export to {bits} bits, only 4 or 8")
    try:
        require_destination(destination, overwrite)
        config = Config.read(source / "config.json")
        settings, packing = family_of(config).settings(config), read_packing(config)
        with ExitStack() as files:
            checkpoint = Checkpoint(find_shards(config), files)
            if native_mxfp4 and "model.layers.0.mlp.experts.gate_up_proj_blocks" not in checkpoint:
                raise ModelError(f"{source} has no MXFP4 experts to keep in their native form")
            weights = Weights(checkpoint, settings, packing, bits)
            tokens = read_special_ids(config, Chat(source), settings.vocab_size)
            with new_export(destination, overwrite) as folder:
                copy_tokenizer(source, folder)
                write_decoder(weights, folder, native_mxfp4)
                checkpoint.require_all_used()
                names = {key: config.values[key] for key in CLASS_KEYS if config.has(key)}
                options = {"bits": bits, "block_size": BLOCK_SIZE, "native_mxfp4": native_mxfp4}
                write_descriptions(folder, settings, tokens, {"recipe": RECIPE, **names, **options})
    except (OSError, MemoryError) as error:
        raise ModelError(f"cannot export to {destination}: {str(error) or 'out of memory'}") from error


def is_current(folder: Path) -> bool:
    """Whether `folder` was made as `export` makes one today, with its default options."""
    try:
        record = read_json(folder / RECORD_FILE)
    except ModelError:
        return False
    expected = {"format_version": FORMAT_VERSION, "recipe": RECIPE, "bits": BITS, "native_mxfp4": False}
    return all(record.get(key) == value for key, value in expected.items())
