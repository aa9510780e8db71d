"""`nibble perplexity`."""

import json
import re
import shutil
import tracemalloc

import numpy as np
import pytest
from tokenizers import Tokenizer, normalizers, processors

from nibble_models.chat import Chat
from nibble_models.export import export
from nibble_models.recipes import Choice
from onnxruntime_ep_nibble.cli import main
from onnxruntime_ep_nibble.engine import loading
from onnxruntime_ep_nibble.scoring import texts
from tests.models import tiny
from tests.models.running import all_logits

from .command import nibble, output

TEXT = "The ferry left a little after six."
CONTEXT = tiny.CONFIG["max_position_embeddings"]


@pytest.fixture(scope="module")
def eight_bits(exported, tmp_path_factory):
    folder = tmp_path_factory.mktemp("eight") / "export"
    export(exported.with_name("checkpoint"), folder, bits=8, float_type="f32")
    return folder


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(TEXT, "utf-8-sig")
    return tmp_path / "text"


def predictions(folder, words, size=CONTEXT, opening=()):
    """On ONNX Runtime alone: the log-probabilities before each token that is scored, and those tokens."""
    tokens = Chat(folder).tokenizer.encode(words, add_special_tokens=False).ids
    starts = range(0 if opening else 1, len(tokens), size - 1)
    windows = [[*(opening or [tokens[start - 1]]), *tokens[start : start + size - 1]] for start in starts]
    logits = np.concatenate([all_logits(folder, window)[:-1] for window in windows]).astype(float)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True), tokens[starts[0] :]


def expected(folder, words, other=None, **windows):
    """The figures of one line, which is for all the texts in `words`."""

    def joined(folder):
        return map(np.concatenate, zip(*(predictions(folder, each, **windows) for each in words), strict=True))

    def perplexity(rows):
        return np.exp(-rows[np.arange(len(tokens)), tokens].mean())

    ours, tokens = joined(folder)
    alone = [perplexity(ours), len(tokens) + len(words)]
    if other is None:
        return alone
    theirs, _ = joined(other)
    divergence = (np.exp(theirs) * (theirs - ours)).sum(axis=1).mean()
    return [*alone, perplexity(theirs), divergence, 100 * np.mean(ours.argmax(axis=1) == theirs.argmax(axis=1))]


def figures(line):
    compared = r"(?:, against (\S+); KL divergence (\S+); top-token agreement (\S+)%)?"
    found = re.fullmatch(rf"(?:P|  .*: p)erplexity (\S+) on (\d+) tokens{compared}", line.rstrip("\n"))
    return [float(figure) for figure in found.groups() if figure]


def scored(capsys, *arguments):
    assert main(["perplexity", *map(str, arguments), "--device=cpu"]) == 0
    return capsys.readouterr().out.splitlines()


def refusal(capsys, *arguments):
    assert main(["perplexity", *map(str, arguments), "--device=cpu"]) == 1
    return capsys.readouterr().err.splitlines()[-1]


def with_tokenizer(exported, folder, edit):
    shutil.copytree(exported, folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    (edit(tokenizer) or tokenizer).save(str(folder / "tokenizer.json"))
    return folder


def test_prose_and_code_are_compared_by_default(exported, eight_bits, capsys, monkeypatch):
    monkeypatch.setenv("ORT_QMOE_CPU_QNBIT_GEMM", "0")  # Or the reference would round activations to int8.
    lines = scored(capsys, exported, "--against", eight_bits)
    prose, code = (path.read_text() for path in texts.DEFAULT_TEXTS.values())
    assert [line.split()[0] for line in lines] == ["Perplexity", "prose:", "code:"]
    for line, words in zip(lines, ([prose, code], [prose], [code]), strict=True):
        assert figures(line) == pytest.approx(expected(exported, words, eight_bits), rel=1e-3)


def test_an_export_has_lost_nothing_against_itself(exported, text, capsys):
    [line] = scored(capsys, exported, "--against", exported, "--text", text)
    perplexity, tokens = expected(exported, [TEXT])
    assert figures(line) == pytest.approx([perplexity, tokens, perplexity, 0, 100], rel=1e-4)


def test_one_name_is_compared_in_two_recipes(exported, eight_bits, text, capsys, monkeypatch):
    folders = {("owner/tiny", Choice("small", block_size=64)): exported, ("owner/tiny", Choice(bits=8)): eight_bits}
    by_folders = scored(capsys, exported, "--against", eight_bits, "--text", text)
    monkeypatch.setattr(loading, "find_export", lambda name, choice: folders[name, choice])
    flags = ("--recipe=small", "--block-size=64", "--against-bits=8", "--text", text)
    assert scored(capsys, "owner/tiny", *flags) == by_folders


@pytest.mark.parametrize("opening", [(), (1,)])
@pytest.mark.parametrize("size", [2, 7])
def test_every_window_starts_as_a_text_does(exported, tmp_path, capsys, monkeypatch, opening, size):
    def add_tokens(tokenizer):
        first, last = map(tokenizer.id_to_token, (1, 2))
        tokenizer.post_processor = processors.TemplateProcessing(
            [first, "$A", last] if opening else ["$A"], special_tokens=[(first, 1), (last, 2)]
        )

    folder, words = with_tokenizer(exported, tmp_path / "export", add_tokens), f"{TEXT}\n" * 3
    (tmp_path / "text").write_text(words)
    monkeypatch.setattr(texts, "_CHARACTERS_PER_PIECE", len(TEXT))
    [line] = scored(capsys, folder, "--text", tmp_path / "text", "--window", size, "--tokens-per-run=4")
    assert figures(line) == pytest.approx(expected(folder, [words], size=size, opening=opening), rel=1e-4)


def test_memory_does_not_grow_with_the_text(exported, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(texts, "_CHARACTERS_PER_PIECE", 500)
    peaks = []
    for lines in (1, 50, 500):
        (tmp_path / "text").write_text(f"{TEXT}\n" * lines)
        tracemalloc.start()
        scored(capsys, exported, "--text", tmp_path / "text", "--window=200")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


@pytest.mark.targets("cuda-ep", "mock-ep")
@pytest.mark.parametrize("tokens_per_run", [1, 20])
def test_a_gpu_agrees_with_the_cpu(exported, target, text, tokens_per_run):
    flags = ("--device=cuda", "--text", text, f"--tokens-per-run={tokens_per_run}", "--against", exported)
    found = figures(output(nibble("perplexity", exported, *flags)))
    assert found == pytest.approx(expected(exported, [TEXT], exported), rel=1e-2), found


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "missing"), (b"\xff", "not UTF-8"), (b"a", "at least 2 tokens"), (b"", "at least 2")]
)
def test_a_bad_text_is_named(exported, text, capsys, content, cause):
    bad = text.with_name("bad")
    if content is not None:
        bad.write_bytes(content)
    last = refusal(capsys, exported, "--text", text, "--text", bad)
    assert cause in last and str(bad) in last


def swap_two_tokens(tokenizer):
    described = json.loads(tokenizer.to_str())
    vocabulary = described["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    return Tokenizer.from_str(json.dumps(described))


def lower_the_case(tokenizer):
    tokenizer.normalizer = normalizers.Lowercase()


@pytest.mark.parametrize(("edit", "cause"), [(swap_two_tokens, "'a' and 'b'"), (lower_the_case, "different tokens")])
def test_another_tokenizer_is_refused(exported, text, tmp_path, capsys, edit, cause):
    other = with_tokenizer(exported, tmp_path / "other", edit)
    last = refusal(capsys, exported, "--against", other, "--text", text)
    assert "cannot be compared" in last and cause in last


def test_a_vocabulary_of_another_size_is_refused(exported, tmp_path, capsys):
    other = shutil.copytree(exported, tmp_path / "other")
    config = json.loads((other / "genai_config.json").read_text())
    config["model"]["vocab_size"] += 8
    (other / "genai_config.json").write_text(json.dumps(config))
    assert "their vocabularies have" in refusal(capsys, exported, "--against", other)
