"""What several subcommands have in common."""

from collections.abc import Callable
from typing import Any

import click

_CAP = "gpu_memory"


def _note_cap(context: click.Context, _parameter: click.Parameter, size: str | None) -> None:
    if size is None:
        return
    from nibble_models.errors import PromptError

    from ..engine.placing import require_size

    try:
        require_size(size)
    except PromptError as error:
        raise click.BadParameter(str(error)) from None
    context.meta[_CAP] = size


def _parse_options(context: click.Context, _parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    if wrong := [pair for pair in pairs if "=" not in pair]:
        raise click.BadParameter(f"{wrong[0]} is not KEY=VALUE")
    return dict(pair.split("=", 1) for pair in pairs) | ({_CAP: context.meta[_CAP]} if _CAP in context.meta else {})


plugin_options = click.option(
    "--option",
    "options",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_parse_options,
    help="An option of the plugin, such as accuracy_level=4. May be repeated.",
)
# It is read first, and arrives among the plugin's options.
gpu_memory_option = click.option(
    "--gpu-memory",
    metavar="SIZE",
    is_eager=True,
    expose_value=False,
    callback=_note_cap,
    help="The most that a process holds on an NVIDIA GPU, such as 10GB. Default: what is free.",
)
cache_tokens_option = click.option(
    "--cache-tokens", type=click.IntRange(1), help="The most tokens that the caches hold. Default: by the free memory."
)
max_batch_option = click.option(
    "--max-batch", type=click.IntRange(1), help="The most sequences in a step. Default: by the device."
)
batch_tokens_option = click.option(
    "--batch-tokens", type=click.IntRange(1), help="The most tokens in a step. Default: by the device."
)
device_option = click.option("--device", default="auto", help="auto, cpu, cuda[:N] or xpu[:N].")
threads_option = click.option(
    "--threads", type=click.IntRange(1, 1024), help="For the CPU's work. Default: one for each core that may be used."
)

_RECIPE_OPTIONS = [
    click.option(
        "--recipe",
        metavar="NAME",
        help="How to round a checkpoint's floats: small, balanced or precise. Default: balanced.",
    ),
    click.option("--bits", type=click.Choice([4, 8]), help="One width for every matrix, in place of a recipe."),
    click.option("--block-size", type=int, help="How many weights share a scale: 16, 32, 64 or 128."),
]


def recipe_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """The fields of a `recipes.Choice`."""
    for option in reversed(_RECIPE_OPTIONS):
        command = option(command)
    return command


def report(line: str) -> None:
    """Standard output is kept for the result."""
    click.echo(line, err=True)
