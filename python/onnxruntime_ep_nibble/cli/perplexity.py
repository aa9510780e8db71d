"""`nibble perplexity`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from .shared import device_option, gpu_memory_option, plugin_options, recipe_options, threads_option

if TYPE_CHECKING:
    from ..scoring.tally import Tally


@click.command()
@click.argument("model")
@recipe_options
@click.option("--against", metavar="OTHER", help="Another export of the model, to measure what MODEL has lost.")
@click.option("--against-recipe", metavar="NAME", help="As --recipe, for OTHER, which is then MODEL by default.")
@click.option("--against-bits", type=click.Choice([4, 8]), help="Likewise.")
@click.option("--against-block-size", type=int, help="Likewise.")
@click.option(
    "--text",
    "paths",
    type=click.Path(dir_okay=False, path_type=Path),
    multiple=True,
    help="A file of UTF-8 text. May be repeated. Default: some ordinary prose and some code.",
)
@click.option("--window", type=click.IntRange(2), default=2048, help="The most tokens that are read as one sequence.")
@click.option("--tokens-per-run", type=click.IntRange(1), default=256, help="1 scores the kernels of a decode step.")
@device_option
@gpu_memory_option
@threads_option
@plugin_options
def perplexity(
    model: str,
    recipe: str | None,
    bits: int | None,
    block_size: int | None,
    against: str | None,
    against_recipe: str | None,
    against_bits: int | None,
    against_block_size: int | None,
    paths: tuple[Path, ...],
    window: int,
    tokens_per_run: int,
    device: str,
    threads: int | None,
    options: dict[str, str],
) -> None:
    """Measure a model's perplexity, and how far it is from another export.

    MODEL and OTHER are as for `nibble run`: an export, a checkpoint folder, a GGUF file or a Hugging Face name.
    """
    from tqdm import tqdm

    from nibble_models.errors import ModelError
    from nibble_models.recipes import Choice

    from ..scoring.tally import Reader, Tally, score
    from ..scoring.texts import DEFAULT_TEXTS, Tokenizers, open_text
    from .opening import find_folder, open_side_by_side

    texts = {name: open_text(path) for name, path in ({str(path): path for path in paths} or DEFAULT_TEXTS).items()}
    sources = [(model, Choice(recipe, bits, block_size))]
    other = Choice(against_recipe, against_bits, against_block_size)
    if against is not None or not other.is_default:
        sources.append((model if against is None else against, other))
    folders = [find_folder(name, device, choice) for name, choice in sources]
    tokenizers, window = Tokenizers(folders), min(window, *(folder.context_length for folder in folders))
    runners = open_side_by_side(folders, device, threads, options, window, tokens_per_run)
    readers = [Reader(runner, min(tokens_per_run, window)) for runner in runners]

    tallies = dict.fromkeys(texts, Tally())
    for name, pieces in texts.items():
        with tqdm(desc=name, unit=" tokens", leave=False, disable=None) as progress:
            for each in tokenizers.windows(pieces, window):
                tallies[name] += score(readers, each)
                progress.update(tallies[name].predicted - progress.n)
        if not tallies[name].predicted:
            raise ModelError(f"perplexity needs a text of at least 2 tokens, and {name} has fewer")

    is_compared = len(runners) > 1
    click.echo(f"Perplexity {_figures(sum(tallies.values(), Tally()), len(tallies), is_compared)}")
    if len(tallies) > 1:
        for name, tally in tallies.items():
            click.echo(f"  {name}: perplexity {_figures(tally, 1, is_compared)}")


def _figures(tally: "Tally", texts: int, is_compared: bool) -> str:
    import numpy as np

    count = tally.predicted
    # Nothing predicts a text's first token.
    alone = f"{np.exp(tally.surprise / count):.4f} on {count + texts} tokens"
    if not is_compared:
        return alone
    return (
        f"{alone}, against {np.exp(tally.other_surprise / count):.4f}; "
        f"KL divergence {max(tally.divergence / count, 0):.6f}; top-token agreement {tally.agreements / count:.2%}"
    )
