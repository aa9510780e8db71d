"""The list of subcommands."""

import click

from .bench import bench


@click.group(commands=[bench], context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
def nibble() -> None:
    """Quantized Mixture-of-Experts models in ONNX Runtime."""
