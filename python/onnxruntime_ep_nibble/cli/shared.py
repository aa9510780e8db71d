"""What several subcommands have in common."""

from collections.abc import Callable
from typing import Any

import click


def _parse_options(_context: click.Context, _parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    if wrong := [pair for pair in pairs if "=" not in pair]:
        raise click.BadParameter(f"{wrong[0]} is not KEY=VALUE")
    return dict(pair.split("=", 1) for pair in pairs)


plugin_options = click.option(
    "--option",
    "options",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_parse_options,
    help="An option of the plugin, such as accuracy_level=4. May be repeated.",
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
