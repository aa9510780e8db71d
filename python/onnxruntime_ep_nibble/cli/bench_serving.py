"""`nibble bench --serving` and `--soak`."""

import json
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

from .shared import report

if TYPE_CHECKING:
    from nibble_models.recipes import Choice

    from ..bench.serving import Setup

PARTS = ("stream", "generate", "long", "http")
LIMITS = ("max_batch", "batch_tokens", "cache_tokens")
_COUNT = click.IntRange(1)
_OPTIONS = [
    click.option("--serving", is_flag=True, help="Time many requests at once, in Python and over HTTP."),
    click.option("--part", "parts", type=click.Choice(PARTS), multiple=True, help="Of --serving. Default: all."),
    click.option("--prompt-tokens", type=_COUNT, help="Of a request of --serving. Default: 1024."),
    click.option("--new-tokens", type=click.IntRange(2), help="Of a request of --serving. Default: 1024."),
    click.option("--clients", type=_COUNT, multiple=True, help="Default: from 1 to 512, and 200 for --soak."),
    click.option("--soak", is_flag=True, help="Send a server many requests, a third of them cancelled or malformed."),
    click.option("--requests", type=_COUNT, default=10_000, help="Of --soak."),
    *(click.option(f"--{name.replace('_', '-')}", type=_COUNT, help="As for `nibble serve`.") for name in LIMITS),
]


def serving_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def time_serving(source: str | dict[str, Any], choice: "Choice", flags: SimpleNamespace) -> None:
    from ..bench.decoder import exported
    from ..bench.serving import Load, measure

    tokens, clients = (8, (1, 4)) if flags.tiny else (1024, (1, 4, 16, 64, 256, 512))
    load = Load(flags.prompt_tokens or tokens, flags.new_tokens or tokens, flags.clients or clients)

    def rows() -> Generator[dict[str, Any]]:
        with exported(source, choice) as folder:
            for row in measure(_setup(folder, flags), load, flags.parts or PARTS):
                row = {"peer": "nibble", "model": Path(flags.model or flags.shape).name} | row
                report(json.dumps(row))
                yield row

    with closing(rows()) as measured:
        show(measured, flags.save, flags.plot)


def run_soak(source: str | dict[str, Any], choice: "Choice", flags: SimpleNamespace) -> None:
    if len(flags.clients) > 1:
        raise click.UsageError("--soak takes one number of --clients")
    from ..bench.decoder import exported
    from ..bench.soak import soak

    with exported(source, choice) as folder:
        for row in soak(_setup(folder, flags), flags.requests, *flags.clients or [200]):
            click.echo(json.dumps(row))


def _setup(folder: Path, flags: SimpleNamespace) -> "Setup":
    from ..bench.serving import Setup

    limits = {name: getattr(flags, name) for name in LIMITS if getattr(flags, name)}
    return Setup(folder, flags.device, flags.options, limits)


def show(rows: Iterable[dict[str, Any]], save: Path | None, plot: Path) -> None:
    """Saves each row as it comes, so that a failure loses none."""
    from ..bench import serving_figures
    from ..bench.figures import Results
    from ..bench.plot import check_path

    check_path(plot)
    results = Results(save)
    for row in rows:
        results.add(row)
    if not (shown := serving_figures.latest(results.rows)):
        raise RuntimeError("there are no figures to show")
    click.echo(serving_figures.render(shown))
    if curves := serving_figures.curves(shown):
        serving_figures.draw(curves, plot)
        report(f"The plot is in {plot}")
