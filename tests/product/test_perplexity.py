"""`nibble perplexity`."""

import re

import numpy as np
import pytest

from nibble_models.chat import Chat
from onnxruntime_ep_nibble.cli import main
from onnxruntime_ep_nibble.cli.perplexity import DEFAULT_TEXT
from tests.models import tiny
from tests.models.running import all_logits

from .command import nibble, output

TEXT = "The ferry left a little after six."


def expected(exported, text):
    """From one run on ONNX Runtime alone."""
    tokens = Chat(exported).tokenizer.encode(text).ids[: tiny.CONFIG["max_position_embeddings"]]
    odds = np.exp(all_logits(exported, tokens).astype(float))
    chances = odds[np.arange(len(tokens) - 1), tokens[1:]] / odds.sum(axis=1)[:-1]
    return np.exp(-np.log(chances).mean()), len(tokens)


def figures(line):
    value, tokens = re.fullmatch(r"Perplexity (\S+) on (\d+) tokens\n", line).groups()
    return float(value), int(tokens)


def test_the_default_text_is_cut_to_the_context(exported, capsys):
    assert main(["perplexity", str(exported), "--device=cpu"]) == 0
    out, err = capsys.readouterr()
    assert figures(out) == pytest.approx(expected(exported, DEFAULT_TEXT.read_text()), rel=1e-4)
    assert "cut to the model's context of 700" in err


@pytest.mark.targets("cuda-ep", "mock-ep")
@pytest.mark.parametrize("tokens_per_run", [1, 20])
def test_a_gpu_agrees_with_the_cpu(exported, target, tmp_path, tokens_per_run):
    (tmp_path / "text").write_text(TEXT, "utf-8-sig")
    flags = ("--device=cuda", "--text", tmp_path / "text", f"--tokens-per-run={tokens_per_run}")
    found = figures(output(nibble("perplexity", exported, *flags)))
    assert found == pytest.approx(expected(exported, TEXT), rel=1e-2), found


@pytest.mark.parametrize(("content", "cause"), [(None, "missing"), (b"\xff", "not UTF-8"), (b"a", "at least 2 tokens")])
def test_a_bad_text_is_named(exported, tmp_path, capsys, content, cause):
    if content:
        (tmp_path / "text").write_bytes(content)
    assert main(["perplexity", str(exported), "--device=cpu", f"--text={tmp_path / 'text'}"]) == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]
