"""`nibble devices`."""

import re
import textwrap

import click

from .. import _devices, get_library_path


@click.command()
def devices() -> None:
    """List the devices that Nibble finds, and say why any kind is missing."""
    import onnxruntime as ort

    from .._log import INFO, WARNING, captured_log
    from .._runtime import ORT_CUDA

    ort.set_default_logger_severity(INFO)
    with captured_log() as log:
        found = _devices()
        ort.set_default_logger_severity(WARNING)
    click.echo(f"Plugin: {get_library_path()}")
    gpus = ["CUDA"] * (ORT_CUDA in ort.get_available_providers()) + ["Intel GPUs"] * ("xpu:0" in found)
    hosts = " and ".join(["the CPU", *gpus]) if gpus else "the CPU only"
    click.echo(f"ONNX Runtime: {ort.__version__} (custom ops run on {hosts})")
    for name, device in found.items():
        click.echo(f"\n{name}: {device.ep_metadata['name']} ({device.ep_name})")
        kernels = f"kernels: {device.ep_metadata['variants'].replace(',', ', ')}"
        click.echo(textwrap.indent(textwrap.fill(kernels, 100), "  "))
    for line in re.findall(r"Nibble\w+ is not offered: .*", log.text):
        click.echo(f"\n{line}")
