"""From a model's tokens to text: streaming, channels and end tokens."""

import json
from random import Random

import pytest

from nibble_models.chat import Chat
from nibble_models.errors import ModelError
from nibble_models.export import export
from nibble_models.folder import Folder
from nibble_models.reply import Reply

from . import families, tiny
from .test_prompts import TURNS, chat_of
from .vocabularies import KINDS, byte_level, random_text

HARMONY = [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "return", "call")]


def read_reply(chat, tokens, prompt=()):
    """The pieces of the answer, and those of the reasoning."""
    reply = Reply(chat.vocabulary, prompt)
    return list(zip(*map(reply.add, tokens), reply.finish(), strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_streamed_text_equals_the_whole_wherever_it_stops(tmp_path, kind):
    chat, random = chat_of(tmp_path, KINDS[kind](), TURNS), Random(0)
    for _ in range(150):
        tokens = chat.tokenizer.encode(random_text(random, ("猫", "🐀", "\ufffd", "<s>"))).ids
        for _ in range(random.randrange(4)):  # Stray bytes, and ids that only a padded embedding has.
            tokens.insert(random.randint(0, len(tokens)), random.randrange(chat.tokenizer.get_vocab_size() + 9))
        for end in range(len(tokens) + 1):
            assert "".join(read_reply(chat, tokens[:end])[0]) == chat.tokenizer.decode(tokens[:end]), tokens[:end]


def test_text_comes_at_once_and_in_whole_characters(exported):
    chat = Chat(exported)
    assert list(filter(None, read_reply(chat, chat.tokenizer.encode("a é<s>猫").ids)[0])) == ["a", " ", "é", "猫"]


@pytest.fixture
def harmony(tmp_path):
    tokenizer = byte_level()
    tokenizer.add_special_tokens(HARMONY)
    return chat_of(tmp_path, tokenizer, TURNS)


@pytest.mark.parametrize(
    ("begun", "reply", "reasoning", "answer"),
    [
        (
            "",
            "<|channel|>analysis<|message|>hm é<|end|><|start|>assistant<|channel|>final<|message|>7 猫",
            "hm é",
            "7 猫",
        ),
        ("", "<|channel|>final <|constrain|>json<|message|>{}", "", "{}"),
        ("", "<|channel|>commentary to=python<|message|>1 + 1", "1 + 1", ""),
        ("", "<|channel|>analysis<|message|>cut sho", "cut sho", ""),
        ("", "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>fin", "hm", ""),
        ("", "no header", "", "no header"),
        ("<|channel|>", "analysis<|message|>hm", "hm", ""),
        ("<|channel|>analysis<|message|>", "hm<|end|><|start|>assistant<|channel|>final<|message|>7", "hm", "7"),
    ],
)
def test_gpt_oss_s_reasoning_is_apart_from_its_answer(harmony, begun, reply, reasoning, answer):
    earlier = "<|start|>assistant<|channel|>analysis<|message|>x<|end|><|start|>user<|message|>hi<|end|>"
    prompt, tokens = (harmony.tokenizer.encode(text).ids for text in (f"{earlier}<|start|>assistant{begun}", reply))
    assert list(map("".join, read_reply(harmony, tokens, prompt))) == [answer, reasoning]


def test_gpt_oss_ends_on_a_return_or_a_call_and_not_between_messages(harmony):
    assert list(map(harmony.tokenizer.id_to_token, harmony.end_tokens)) == ["<|return|>", "<|call|>"]


def stop_tokens(checkpoint, generation=None, **tokenizer):
    if generation is not None:
        (checkpoint / "generation_config.json").write_text(json.dumps(generation))
    (checkpoint / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    export(checkpoint, checkpoint.parent / "out")
    return Folder.open(checkpoint.parent / "out").stop_tokens


@pytest.mark.parametrize(
    ("config", "generation", "tokenizer", "expected"),
    [
        (5, {"eos_token_id": [3, 4], "pad_token_id": None}, {}, {3, 4}),
        (tiny.STOP, {"eos_token_id": 3, "pad_token_id": -1}, {}, {3, tiny.STOP}),
        ([5, 6], {}, {"eos_token": "<s>"}, {5, 6, 257}),
        (None, None, {"eos_token": "</s>", "eot_token": "<s>"}, {tiny.STOP, 257}),
        (5, None, {"eos_token": "<not in the model>"}, {5}),
        (None, None, {}, set()),
    ],
)
def test_every_end_token_is_recorded(tmp_path, config, generation, tokenizer, expected):
    checkpoint = tiny.write_checkpoint(tmp_path / "checkpoint", eos_token_id=config)
    assert stop_tokens(checkpoint, generation, **tokenizer) == expected


def test_a_default_end_token_outside_a_small_vocabulary_is_no_fault(tmp_path):
    checkpoint = families.write_checkpoint(tmp_path / "checkpoint", "olmoe", eos_token_id=50279)
    assert stop_tokens(checkpoint, eos_token="</s>") == {tiny.STOP}


@pytest.mark.parametrize("key", ["eos_token_id", "bos_token_id", "pad_token_id"])
@pytest.mark.parametrize("value", [tiny.VOCAB, -2, 2**70])
def test_a_token_id_outside_the_vocabulary_is_named(checkpoint, key, value):
    with pytest.raises(ModelError, match=f"generation_config.json: {key} has {value}, outside"):
        stop_tokens(checkpoint, {key: value})
