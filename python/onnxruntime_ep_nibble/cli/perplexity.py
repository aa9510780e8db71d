"""`nibble perplexity`."""

from pathlib import Path

import click

from .shared import plugin_options, report, threads_option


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
    from nibble_models import perplexity as scoring
    from nibble_models.chat import Chat
    from nibble_models.files import read_text

    from .opening import Setup, find_folder, open_decoder

    words = read_text(text or scoring.DEFAULT_TEXT)
    folder = find_folder(model, device)
    tokens = Chat(folder.path).encode_text(words)
    if len(tokens) > folder.context_length:
        report(f"The text has {len(tokens)} tokens, and is cut to the model's context of {folder.context_length}.")
        del tokens[folder.context_length :]
    decoder = open_decoder(folder, folder.whole_graph, Setup(device, threads, options))
    click.echo(f"Perplexity {scoring.perplexity(decoder, tokens, tokens_per_run):.4f} on {len(tokens)} tokens")
