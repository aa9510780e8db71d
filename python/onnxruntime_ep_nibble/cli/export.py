"""`nibble export`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from .. import session
from .shared import recipe_options, report

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions


def _open_on_cpu(model: bytes, settings: SessionOptions) -> InferenceSession:
    return session(model, "cpu", sess_options=settings, accuracy_level=4)


@click.command()
@click.argument("checkpoint")
@click.argument("out", type=click.Path(path_type=Path))
@recipe_options
@click.option(
    "--calibrate",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A file of UTF-8 text that the model reads, so that its 4-bit weights can be rounded better. Takes minutes.",
)
@click.option("--native-mxfp4", is_flag=True, help="Store MXFP4 experts as quant_type=fp4, not as int8 of equal value.")
@click.option(
    "--float",
    "float_type",
    type=click.Choice(["f16", "bf16", "f32"]),
    help="The type of activations and scales. Default: f16, or f32 if a weight does not fit that.",
)
@click.option("--overwrite", is_flag=True, help="Replace the files of an earlier export in OUT, and no others.")
def export(
    checkpoint: str,
    out: Path,
    recipe: str | None,
    bits: int | None,
    block_size: int | None,
    calibrate: Path | None,
    native_mxfp4: bool,
    float_type: str | None,
    overwrite: bool,
) -> None:
    """Write a checkpoint as a quantized ONNX folder.

    CHECKPOINT is a folder, a GGUF file or a Hugging Face name.
    """
    from nibble_models import export as exporter
    from nibble_models.calibration import Calibration
    from nibble_models.destination import require_destination
    from nibble_models.files import read_text
    from nibble_models.hub import find_checkpoint
    from nibble_models.recipes import Choice

    Choice(recipe, bits, block_size)  # These fail before any download.
    require_destination(out, overwrite)
    calibration = Calibration(read_text(calibrate), _open_on_cpu) if calibrate else None
    exporter.export(
        find_checkpoint(checkpoint),
        out,
        recipe=recipe,
        bits=bits,
        block_size=block_size,
        calibration=calibration,
        native_mxfp4=native_mxfp4,
        float_type=float_type,
        overwrite=overwrite,
    )
    report(f"Exported to {out}")
