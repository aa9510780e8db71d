"""`nibble export`."""

from pathlib import Path

import click

from .shared import recipe_options, report


@click.command()
@click.argument("checkpoint")
@click.argument("out", type=click.Path(path_type=Path))
@recipe_options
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
    native_mxfp4: bool,
    float_type: str | None,
    overwrite: bool,
) -> None:
    """Write a checkpoint as a quantized ONNX folder.

    CHECKPOINT is a folder or a Hugging Face name.
    """
    from nibble_models import export as exporter
    from nibble_models.destination import require_destination
    from nibble_models.hub import find_checkpoint
    from nibble_models.recipes import Choice

    Choice(recipe, bits, block_size)  # Both before any download.
    require_destination(out, overwrite)
    exporter.export(
        find_checkpoint(checkpoint),
        out,
        recipe=recipe,
        bits=bits,
        block_size=block_size,
        native_mxfp4=native_mxfp4,
        float_type=float_type,
        overwrite=overwrite,
    )
    report(f"Exported to {out}")
