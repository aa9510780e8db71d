"""`nibble perplexity`."""

import dataclasses
import statistics
from pathlib import Path

import click

from .shared import plugin_options, report, threads_option

# The opening of Abraham Lincoln's second inaugural address, of 1865, which is in the public domain.
DEFAULT_TEXT = Path(__file__).with_name("second_inaugural.txt")


@click.command()
@click.argument("model")
@click.option(
    "--text",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A file of UTF-8 text. Default: the opening of Lincoln's second inaugural address.",
)
@click.option("--tokens-per-run", type=click.IntRange(1), default=256, help="1 scores the kernels of a decode step.")
@click.option("--device", default="auto", help="auto, cpu, cuda[:N] or xpu[:N].")
@threads_option
@plugin_options
def perplexity(
    model: str, text: Path | None, tokens_per_run: int, device: str, threads: int | None, options: dict[str, str]
) -> None:
    """Measure a model's perplexity on a text, to compare devices or options.

    MODEL is as for `nibble run`.
    """
    import numpy as np

    from nibble_models.errors import ModelError
    from nibble_models.files import read_text

    from .opening import find_folder, open_model

    words = read_text(text or DEFAULT_TEXT)
    opened = open_model(find_folder(model, device), device, threads, options)
    tokens = opened._chat.encode_text(words)
    if len(tokens) < 2:
        raise ModelError(f"perplexity needs a text of at least 2 tokens, and this has {len(tokens)}")
    if len(tokens) > opened.context_length:
        report(f"The text has {len(tokens)} tokens, and is cut to the model's context of {opened.context_length}.")
        del tokens[opened.context_length :]
    request = opened._request(tokens, {"max_tokens": 0, "prompt_logprobs": 0})
    [answer] = opened._answer(dataclasses.replace(request, tokens_per_step=tokens_per_run))
    surprise = -statistics.fmean(logprob for logprob in answer.prompt_logprobs or () if logprob is not None)
    click.echo(f"Perplexity {np.exp(surprise):.4f} on {len(tokens)} tokens")
