"""Turns a checkpoint into an ONNX folder."""

import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

from .builder import write_decoder
from .calibration import Calibration
from .chat import Chat
from .descriptions import write_descriptions
from .destination import new_export, require_destination
from .errors import ModelError, RangeError
from .files import read_json
from .folder import FORMAT_VERSION, RECORD_FILE
from .gguf.file_names import is_gguf
from .recipes import DEFAULT_CHOICE, Choice
from .rounding import Rounder
from .sampling_defaults import read_sampling
from .source import Source, open_folder
from .special_ids import read_special_ids
from .tokenizer import copy_tokenizer, describe_choice

# Raise it when the same checkpoint and options would give another export, so that cached ones are made again.
REVISION = 8
FLOAT_TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}


def export(
    source: Path,
    destination: Path,
    *,
    recipe: str | None = None,
    bits: int | None = None,
    block_size: int | None = None,
    calibration: Calibration | None = None,
    native_mxfp4: bool = False,
    float_type: str | None = None,
    overwrite: bool = False,
) -> None:
    """Creates the folder `destination` from `source`, a checkpoint folder or a GGUF file, whole or not at all.

    Float matrices are rounded as `recipe` says, or all to `bits` bits, 4 or 8, and in blocks of `block_size` if that is
    given. `calibration` improves those of 4 bits. Quantized matrices keep their values. MXFP4 experts are stored as
    int8, or with `native_mxfp4` as QMoE's `quant_type=fp4`. `float_type` is "f16", "bf16" or "f32"; by default the
    first, or the last if a weight does not fit that. `overwrite` replaces the files of an earlier export, once the new
    ones are complete. Raises `ModelError` for a fault in the checkpoint, the request or the disk.
    """
    choice = Choice(recipe, bits, block_size)
    if float_type not in (None, *FLOAT_TYPES):
        raise ModelError(f"cannot export to the float type {float_type}, only {', '.join(FLOAT_TYPES)}")
    write = partial(_write, source, destination, choice, calibration, native_mxfp4, overwrite)
    try:
        try:
            write(float_type)
        except RangeError as error:
            if float_type:
                raise
            print(f"Exporting in f32, since {error}", file=sys.stderr)
            write("f32")
    except (OSError, MemoryError) as error:
        raise ModelError(f"cannot export to {destination}: {str(error) or 'out of memory'}") from error


def _write(
    source: Path,
    destination: Path,
    choice: Choice,
    calibration: Calibration | None,
    native_mxfp4: bool,
    overwrite: bool,
    float_type: str | None,
) -> None:
    require_destination(destination, overwrite)
    with ExitStack() as files:
        opened = _open(source, files, choice)
        model, weights, sampling = opened.model, opened.weights, read_sampling(opened.generation or opened.config)
        if native_mxfp4 and not weights.has_fp4_experts():
            raise ModelError(f"{source} has no MXFP4 experts to keep in their native form")
        if float_type is None and weights.is_f32(model):
            print("Exporting in f32, since the checkpoint keeps f32 beside its codes", file=sys.stderr)
            float_type = "f32"
        float_type = float_type or "f16"
        chat = Chat(tokenizer_folder := opened.tokenizer_folder())
        tokens = read_special_ids(opened.config, opened.generation, chat, model.vocab_size)
        with new_export(destination, overwrite) as folder:
            copy_tokenizer(tokenizer_folder, folder)
            write_decoder(
                model,
                weights,
                folder,
                Rounder(choice.resolve(model.has_experts), native_mxfp4),
                FLOAT_TYPES[float_type],
                calibration,
            )
            names = opened.class_hints | describe_choice(folder, chat.class_name)
            options = {
                "rounding": choice.label,
                "calibrated": calibration is not None,
                "native_mxfp4": native_mxfp4,
                "float": float_type,
            }
            options |= weights.conversions.report(8 * np.dtype(FLOAT_TYPES[float_type]).itemsize)
            write_descriptions(folder, model, tokens, sampling, {"recipe": REVISION, **names, **options})


def _open(source: Path, files: ExitStack, choice: Choice) -> Source:
    if not (source.is_file() or is_gguf(source.name)) or source.is_dir():
        return open_folder(source, files, choice)
    from .gguf.model import open_gguf  # Every load would wait for the `gguf` package.

    return open_gguf(source, files, choice)


def has_mxfp4(source: Path) -> bool:
    """Whether the checkpoint's experts are FP4."""
    with ExitStack() as files:
        return _open(source, files, DEFAULT_CHOICE).weights.has_fp4_experts()


def is_current(folder: Path, choice: Choice) -> bool:
    """Whether `folder` was made as `export` makes one today, for this choice."""
    try:
        record = read_json(folder / RECORD_FILE)
    except ModelError:
        return False
    expected = {"format_version": FORMAT_VERSION, "recipe": REVISION, "rounding": choice.label}
    return all(record.get(key) == value for key, value in expected.items())
