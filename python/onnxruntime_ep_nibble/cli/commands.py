"""The list of subcommands."""

import importlib.metadata
import sys
import tomllib
from collections.abc import Sequence

import click

from .. import _checkout
from .bench import bench
from .bench_cpu import bench_growth, bench_llama, bench_model
from .bench_offload import bench_offload
from .devices import devices
from .export import export
from .inspect import inspect
from .perplexity import perplexity
from .run import run
from .serve import serve


def _show_version(context: click.Context, _parameter: click.Parameter, wanted: bool) -> None:
    if not wanted:
        return
    if checkout := _checkout():
        version = tomllib.loads((checkout / "Cargo.toml").read_text(encoding="utf-8"))["package"]["version"]
    else:
        version = importlib.metadata.version("onnxruntime-ep-nibble")
    click.echo(f"nibble, version {version}")
    context.exit()


@click.group(
    commands=[
        run,
        serve,
        export,
        inspect,
        perplexity,
        bench,
        bench_model,
        bench_llama,
        bench_growth,
        bench_offload,
        devices,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_version,
    help="Show the version and exit.",
)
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
