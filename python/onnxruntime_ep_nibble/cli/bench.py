"""`nibble bench`."""

import json
import re
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from ..bench.peers import PEERS
from ..bench.shapes import SHAPES, TINY
from .bench_serving import LIMITS, run_soak, serving_options, show, time_serving
from .shared import plugin_options, recipe_options, report

if TYPE_CHECKING:
    from nibble_models.recipes import Choice

_FILE = click.Path(dir_okay=False, path_type=Path)
# The flags that every mode takes, and then each mode's own.
_SHARED = ("model", "device", "variant", "tiny")
_WHOLE_MODEL, _FIGURES = ("shape", "recipe", "bits", "block_size", "options"), ("save", "load", "plot")
_MODES = {
    "decoder": (*_WHOLE_MODEL, "peers", "tokens", "decode_steps"),
    "serving": (*_WHOLE_MODEL, *_FIGURES, *LIMITS, "parts", "clients", "prompt_tokens", "new_tokens"),
    "soak": (*_WHOLE_MODEL, *LIMITS, "clients", "requests"),
    "layers": (*_FIGURES, "peers", "groups", "only", "tokens"),
}


def _pattern(_context: click.Context, _parameter: click.Parameter, text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise click.BadParameter(f"{text} is not a regular expression: {error}") from error
    return text


only_option = click.option(
    "--only", default="", metavar="REGEX", callback=_pattern, help="Only the workloads whose names match."
)
variant_option = click.option("--variant", metavar="NAMES", help="The plugin's option of that name.")
tiny_option = click.option("--tiny", is_flag=True, help="Shrink the workloads, to check that the benchmark runs.")


@click.command()
@click.argument("model", required=False)
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda", "xpu"]), default="auto")
@click.option(
    "--peer",
    "peers",
    type=click.Choice(list(PEERS)),
    multiple=True,
    help="Who is timed. Default: all that are installed.",
)
@click.option(
    "--group",
    "groups",
    type=click.Choice(["main", "w4a8", "extra"]),
    multiple=True,
    default=["main", "w4a8"],
    help="Which workloads, without MODEL.",
)
@only_option
@click.option("--tokens", type=click.IntRange(1), multiple=True, help="In place of each workload's token counts.")
@variant_option
@tiny_option
@click.option("--save", type=_FILE, help="Append each figure to this file, as a line of JSON.")
@click.option("--load", type=_FILE, multiple=True, help="Show saved figures, and time nothing.")
@click.option("--plot", type=_FILE, default="nibble-bench.png", help="Where the plot goes: .png, .svg or .pdf.")
@click.option("--decoder", is_flag=True, help="Time generation with MODEL, or else with random weights.")
@click.option("--shape", type=click.Choice(list(SHAPES)), default="gpt-oss-20b", help="Of a model with random weights.")
@click.option("--decode-steps", type=click.IntRange(1), help="With --decoder, watch memory this long. Default: 10000.")
@serving_options
@recipe_options
@plugin_options
def bench(**given: Any) -> None:
    """Time Nibble beside its peers, as a table and a plot.

    With MODEL, which is as for `nibble inspect`, the workloads have the shapes of its nodes. Repeat
    --peer, --group, --tokens, --load, --part or --clients to give several.
    """
    flags = SimpleNamespace(**given)
    mode = next((name for name in _MODES if given.get(name)), "layers")
    for name in sorted(given.keys() - {mode, *_SHARED, *_MODES[mode]}):
        others = [f"--{other}" for other, names in _MODES.items() if name in names]
        _refuse(f"needs {' or '.join(others)}" if mode == "layers" else f"does not go with --{mode}", name)
    if flags.model:
        _refuse("does not go with MODEL", "shape")
    if mode == "layers":
        return _layers(flags)
    if mode == "serving" and flags.load:
        from ..bench import figures

        return show(figures.load(flags.load), None, flags.plot)
    from nibble_models.recipes import Choice

    choice = Choice(flags.recipe, flags.bits, flags.block_size)
    flags.options |= {"variant": flags.variant} if flags.variant else {}
    source = flags.model or SHAPES[flags.shape] | (TINY if flags.tiny else {})
    {"decoder": _decoder, "serving": time_serving, "soak": run_soak}[mode](source, choice, flags)


def _decoder(source: str | dict[str, Any], choice: "Choice", flags: SimpleNamespace) -> None:
    if others := [peer for peer in flags.peers if peer not in ("nibble", "floor")]:
        raise click.UsageError(f"--decoder times nibble alone, and not --peer {others[0]}")
    from ..bench import contest
    from ..bench.decoder import measure

    backend, peers = contest.choose_backend(flags.device), flags.peers
    has_floor = "floor" in contest.choose_peers(backend, peers) if peers else contest.can_time("floor", backend)
    rates = contest.device_rates(backend) if has_floor else None
    if rates:
        click.echo(json.dumps(rates))
    for row in measure(
        source, choice, flags.device, flags.options, flags.tokens, flags.tiny, flags.decode_steps, rates
    ):
        click.echo(json.dumps({"peer": "nibble"} | row))


def _layers(flags: SimpleNamespace) -> None:
    from ..bench import contest, figures, table, workloads
    from ..bench.plot import check_path, draw

    check_path(flags.plot)
    results = figures.Results(flags.save)
    if flags.load:
        results.rows = figures.load(flags.load)
    else:
        backend = contest.choose_backend(flags.device)
        if flags.model is None:
            listed = workloads.of_groups(backend, flags.groups)
        else:
            from ..bench.of_model import workloads_of

            listed = workloads_of(flags.model, backend)
        chosen = workloads.select(listed, flags.only, flags.tokens, flags.tiny)
        contest.Contest(backend, flags.variant, results).run(contest.choose_peers(backend, flags.peers), chosen)
    lines = figures.lines(results.rows, flags.only if flags.load else "")
    if not lines:
        raise RuntimeError("there are no figures to show")
    click.echo(table.render(lines, figures.rates(results.rows)))
    draw(lines, flags.plot)
    report(f"The plot is in {flags.plot}")
    if results.failures:
        raise RuntimeError(f"{results.failures} of Nibble's runs failed")


def _refuse(why: str, name: str) -> None:
    context = click.get_current_context()
    for parameter in context.command.params:
        if parameter.name == name and context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{parameter.get_error_hint(context)} {why}")
