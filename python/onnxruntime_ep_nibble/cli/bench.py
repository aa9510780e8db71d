"""`nibble bench`."""

import json
import re
from pathlib import Path

import click
from click.core import ParameterSource

from ..bench.peers import PEERS
from ..bench.shapes import SHAPES, TINY
from .shared import plugin_options, recipe_options, report

_FILE = click.Path(dir_okay=False, path_type=Path)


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
@click.option("--shape", type=click.Choice(list(SHAPES)), default="gpt-oss-20b", help="Of --decoder's random weights.")
@click.option("--decode-steps", type=click.IntRange(1), help="With --decoder, watch memory this long. Default: 10000.")
@recipe_options
@plugin_options
def bench(
    model: str | None,
    device: str,
    peers: tuple[str, ...],
    groups: tuple[str, ...],
    only: str,
    tokens: tuple[int, ...],
    variant: str | None,
    tiny: bool,
    save: Path | None,
    load: tuple[Path, ...],
    plot: Path,
    decoder: bool,
    shape: str,
    decode_steps: int | None,
    recipe: str | None,
    bits: int | None,
    block_size: int | None,
    options: dict[str, str],
) -> None:
    """Time Nibble beside its peers, as a table and a plot.

    With MODEL, which is as for `nibble inspect`, the workloads have the shapes of its nodes. Repeat
    --peer, --group, --tokens or --load to give several.
    """
    if decoder:
        _refuse("does not go with --decoder", "groups", "only", "save", "load", "plot")
        if model:
            _refuse("does not go with MODEL", "shape")
        if others := [peer for peer in peers if peer not in ("nibble", "floor")]:
            raise click.UsageError(f"--decoder times nibble alone, and not --peer {others[0]}")
        from nibble_models.recipes import Choice

        from ..bench import contest
        from ..bench.decoder import measure

        choice = Choice(recipe, bits, block_size)
        options |= {"variant": variant} if variant else {}
        backend = contest.choose_backend(device)
        has_floor = "floor" in contest.choose_peers(backend, peers) if peers else contest.can_time("floor", backend)
        rates = contest.device_rates(backend) if has_floor else None
        if rates:
            click.echo(json.dumps(rates))
        source = model or SHAPES[shape] | (TINY if tiny else {})
        for row in measure(source, choice, device, options, tokens, tiny, decode_steps, rates):
            click.echo(json.dumps({"peer": "nibble"} | row))
        return
    _refuse("needs --decoder", "shape", "decode_steps", "recipe", "bits", "block_size", "options")
    from ..bench import contest, figures, table, workloads
    from ..bench.plot import check_path, draw

    check_path(plot)
    results = figures.Results(save)
    if load:
        results.rows = figures.load(load)
    else:
        backend = contest.choose_backend(device)
        if model is None:
            listed = workloads.of_groups(backend, groups)
        else:
            from ..bench.of_model import workloads_of

            listed = workloads_of(model, backend)
        chosen = workloads.select(listed, only, tokens, tiny)
        contest.Contest(backend, variant, results).run(contest.choose_peers(backend, peers), chosen)
    lines = figures.lines(results.rows, only if load else "")
    if not lines:
        raise RuntimeError("there are no figures to show")
    click.echo(table.render(lines, figures.rates(results.rows)))
    draw(lines, plot)
    report(f"The plot is in {plot}")
    if results.failures:
        raise RuntimeError(f"{results.failures} of Nibble's runs failed")


def _refuse(why: str, *names: str) -> None:
    context = click.get_current_context()
    for parameter in context.command.params:
        if parameter.name in names and context.get_parameter_source(parameter.name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{parameter.get_error_hint(context)} {why}")
