import dataclasses
import json

import numpy as np
import pytest

from nibble_models import hub
from nibble_models.chat import Chat
from nibble_models.errors import ModelError
from nibble_models.folder import LAST_LOGITS_GRAPH_FILE, Folder
from nibble_models.generate import Decoder, generate
from nibble_models.sampling import Sampler
from onnxruntime_ep_nibble.harness.reference import worst_row_error

from . import tiny
from .running import all_logits, plain_session


def decoder_of(exported, **changes):
    folder = dataclasses.replace(Folder.open(exported), **changes)
    return Decoder(plain_session(exported / LAST_LOGITS_GRAPH_FILE), folder)


def answer(decoder, limit):
    return list(generate(decoder, decoder.feed(tiny.TOKENS), limit, Sampler()))


@pytest.mark.parametrize(
    ("pieces", "capacities"),
    [([255, 1, 1, 1, 300, 1], [256, 256, 512, 512, 700, 700]), ([600, 1], [600, 700])],
)
def test_a_growing_cache_gives_the_logits_of_one_run(exported, pieces, capacities):
    tokens = np.random.default_rng(1).integers(tiny.VOCAB, size=sum(pieces)).tolist()
    expected = all_logits(exported, tokens)
    decoder = decoder_of(exported)
    for piece, capacity in zip(pieces, capacities, strict=True):
        logits = decoder.feed(tokens[decoder.length : decoder.length + piece])
        assert worst_row_error(logits, expected[decoder.length - 1]) < tiny.TOLERANCE
        assert decoder.capacity == capacity


def test_greedy_takes_the_likeliest_token_until_it_must_stop(exported):
    tokens = answer(decoder_of(exported, stop_tokens=frozenset()), 8)
    assert tokens == all_logits(exported, tiny.TOKENS + tokens[:7])[-8:].argmax(axis=-1).tolist()
    assert answer(decoder_of(exported, stop_tokens={tokens[-1]}), 99) == tokens[: tokens.index(tokens[-1])]
    assert answer(decoder_of(exported, stop_tokens=frozenset(), context_length=len(tiny.TOKENS) + 2), 99) == tokens[:3]


def test_logits_that_are_not_finite_are_an_error(exported):
    with pytest.raises(ModelError, match="not finite"):
        next(generate(decoder_of(exported), np.array([0, np.nan], np.float32), 1, Sampler()))


@pytest.mark.parametrize(("length", "cause"), [(0, "prompt is empty"), (701, "701 tokens .* context of 700")])
def test_a_prompt_that_cannot_run_is_refused(exported, length, cause):
    with pytest.raises(ModelError, match=cause):
        decoder_of(exported).feed([1] * length)


def rendered(folder, prompt):
    chat = Chat(folder)
    return chat.tokenizer.decode(chat.encode(prompt), skip_special_tokens=False)


def test_the_template_is_the_file_or_the_config_or_none(checkpoint):
    assert rendered(checkpoint, "{{ 1 }}") == "<s>user:{{ 1 }}>"
    (checkpoint / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "</s>"}}))
    assert rendered(checkpoint, "bare") == "bare"
    (checkpoint / "chat_template.jinja").write_text("{{ messages[0].content | tojson }}{{ eos_token }}")
    assert rendered(checkpoint, "<é>") == '"<é>"</s>'


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_bad_template_is_an_error(checkpoint, template, cause):
    (checkpoint / "chat_template.jinja").write_text(template)
    with pytest.raises(ModelError, match=f"chat template .*{cause}"):
        Chat(checkpoint).encode("hello")


def test_streamed_text_comes_in_whole_characters(exported):
    chat = Chat(exported)
    assert list(chat.decode(chat.tokenizer.encode("a é<s>猫").ids)) == ["a", " ", "é", "猫"]


def test_a_named_model_is_downloaded_and_exported_once(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(hub, "snapshot_download", lambda name, allow_patterns: checkpoint)
    folder = hub.find_export("owner/tiny")
    assert folder == tmp_path / "cache/nibble/models/owner--tiny/int4-v1"
    assert Folder.open(folder).layers == tiny.LAYERS

    def offline(name, allow_patterns):
        raise ConnectionError("no route")

    monkeypatch.setattr(hub, "snapshot_download", offline)
    assert hub.find_export("owner/tiny") == folder
    with pytest.raises(ModelError, match=r"owner/other is not a folder, and downloading .* failed: no route"):
        hub.find_export("owner/other")
    with pytest.raises(ModelError, match="neither a folder nor a Hugging Face name"):
        hub.find_export("../no such folder")
