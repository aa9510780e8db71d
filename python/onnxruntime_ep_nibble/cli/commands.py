"""The list of subcommands."""

import sys
from collections.abc import Sequence

import click

from .bench import bench
from .bench_cpu import bench_growth, bench_model
from .devices import devices
from .export import export
from .inspect import inspect
from .perplexity import perplexity
from .run import run


@click.group(
    commands=[run, export, inspect, perplexity, bench, bench_model, bench_growth, devices],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="onnxruntime-ep-nibble")
def nibble() -> None:
    """Quantized Mixture-of-Experts models in ONNX Runtime."""


def dispatch(arguments: Sequence[str]) -> int:
    """In place of Click's own `main`, which would answer Ctrl-C and a closed pipe in its own way."""
    try:
        with nibble.make_context("nibble", list(arguments)) as context:
            nibble.invoke(context)
    except click.exceptions.Exit as stop:
        return stop.exit_code
    except click.ClickException as mistake:
        mistake.show()
        return mistake.exit_code
    sys.stdout.flush()  # so that a full disk is reported like any other failure
    return 0
