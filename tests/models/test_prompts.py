"""A conversation gets the token ids that transformers gives it, except that a user's text stays text."""

import json
import shutil
from random import Random
from unittest import mock

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from nibble_models.chat import Chat
from nibble_models.errors import ModelError, PromptError
from nibble_models.export import export

from . import families
from .vocabularies import KINDS, SPECIAL, byte_level, random_text

TURNS = "{% for m in messages %}<|user|>{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
TEMPLATES = [
    "{{ bos_token }}" + TURNS + "{% if add_generation_prompt %}<|user|>{{ eos_token }}{{ image_token }}{% endif %}",
    "{% if tools is not none or documents is not none %}tools{% endif %}" + TURNS + "{{ pad_token }}{{ unk_token }}",
    "{% for m in messages %}\n  {% generation %}{{ m.content | trim }} {{ eos_token }}{% endgeneration %}\n"
    "{% endfor %}\n",
    "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + m.content | length %}"
    "{% if loop.index > 2 %}{% break %}{% endif %}{{ m | tojson(ensure_ascii=loop.first) }}{% endfor %}"
    "{{ ns.n }}<tool>",
]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return folder


def random_files(random):
    """A tokenizer whose template, special tokens and settings are in random places and forms, which compete."""
    kind = random.choice(list(KINDS))
    tokenizer, config, files = KINDS[kind](), {}, {}

    def sometimes():
        return random.random() < 0.4

    def token(text):
        return random.choice([text, {"__type": "AddedToken", "content": text, "lstrip": sometimes(), "special": True}])

    if sometimes():
        tokenizer.enable_truncation(3)
    if sometimes():
        tokenizer.enable_padding(length=99, pad_token="<unk>")
    config |= {f"{name}_token": token(random.choice(SPECIAL[1:])) for name in ("bos", "eos", "pad") if sometimes()}
    config |= {key: sometimes() for key in ("add_bos_token", "add_prefix_space", "legacy") if sometimes()}
    new_id = tokenizer.get_vocab_size()
    optional = {
        "extra_special_tokens": {"image_token": "<|end|>"},
        "model_max_length": 4,
        "added_tokens_decoder": {new_id: {"content": "<tool>", "special": sometimes()}},
        "tokenizer_class": random.choice(
            ["PreTrainedTokenizerFast", "LlamaTokenizer", "GPT2Tokenizer", "Qwen2Tokenizer"]
        ),
    }
    config |= {key: value for key, value in optional.items() if sometimes()}
    if kind == "word_level":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    named = [{"name": name, "template": random.choice(TEMPLATES)} for name in ("tool_use", "default")]
    config["chat_template"] = random.choice([*TEMPLATES, named])
    optional = {
        "special_tokens_map.json": {"bos_token": "<|user|>", "eos_token": {"content": "<|end|>"}},
        "added_tokens.json": {"<tool>": new_id},
        "chat_template.jinja": random.choice(TEMPLATES),
        "additional_chat_templates/default.jinja": random.choice(TEMPLATES),
    }
    files |= {name: content for name, content in optional.items() if sometimes()}
    return files | {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": config}


def random_messages(random, more=()):
    roles = ["system"] * random.randrange(2) + ["user", "assistant"] * random.randrange(3) + ["user"]
    return [{"role": role, "content": random_text(random, more)} for role in roles]


def encode(chat, messages):
    return chat.encode(messages[-1]["content"], messages[:-1])


@pytest.mark.parametrize("seed", range(60))
def test_a_conversation_gets_the_ids_of_transformers_from_a_checkpoint_and_from_its_export(tmp_path, seed):
    random = Random(seed)
    case = random.choice(["granitemoe", "qwen3_moe", "mixtral", "olmoe", "gpt_oss"])
    checkpoint = write(families.write_checkpoint(tmp_path / "checkpoint", case), random_files(random))
    export(checkpoint, tmp_path / "out")
    theirs, ours = AutoTokenizer.from_pretrained(checkpoint), [Chat(checkpoint), Chat(tmp_path / "out")]
    for messages in (random_messages(random) for _ in range(10)):
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert [encode(chat, messages) for chat in ours] == [expected] * 2, messages
        text = messages[0]["content"]
        assert ours[1].encode_text(text) == theirs.encode(text), text


def chat_of(folder, tokenizer, template, **config):
    return Chat(
        write(
            folder,
            {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": {"chat_template": template, **config}},
        )
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "template", [TURNS, "<|user|>{% for m in messages %}{{ m.content | trim }}{% endfor %}<|end|>"]
)
def test_the_control_tokens_are_the_template_s_alone(tmp_path, kind, template):
    chat, random = chat_of(tmp_path, KINDS[kind](), template), Random(0)
    controls = set(map(chat.tokenizer.token_to_id, SPECIAL[1:]))
    for _ in range(200):
        messages = random_messages(random, (*SPECIAL, "<|END|>", "<|en", "d|>", "</", "s>"))
        expected = encode(chat, [message | {"content": "the"} for message in messages])
        assert [id for id in encode(chat, messages) if id in controls] == [id for id in expected if id in controls], (
            messages
        )
        assert not controls & {*chat.encode_text(messages[0]["content"])[kind == "byte_fallback" :]}


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback"])
def test_a_spelled_token_is_cut_up_as_any_other_text_is(tmp_path, kind):
    chat, random = chat_of(tmp_path, KINDS[kind](), "<|user|>{{ messages[0].content }}<|user|>"), Random(1)
    definition = json.loads(chat.tokenizer.to_str())
    definition["added_tokens"] = [
        token | {"content": "\0"} for token in definition["added_tokens"] if token["content"] == "<|user|>"
    ]
    unaware, marker = Tokenizer.from_str(json.dumps(definition)), chat.tokenizer.token_to_id("<|user|>")
    for text in (random_text(random, tuple(SPECIAL)) for _ in range(200)):
        assert chat.encode(text) == [marker, *unaware.encode(f"\0{text}", add_special_tokens=False).ids[1:], marker], (
            text
        )


def rendered(chat, *arguments):
    return chat.tokenizer.decode(chat.encode(*arguments))


@pytest.mark.parametrize("ascii_only", [False, True])
def test_a_spelled_token_survives_a_template_s_filters(tmp_path, ascii_only):
    chat = chat_of(tmp_path, byte_level(), f"{{{{ messages[0].content | trim | tojson(ensure_ascii={ascii_only}) }}}}")
    assert json.loads(rendered(chat, " cp <s> 🐀 </s> < ")) == "cp <s> 🐀 </s> <"


def test_a_template_s_tags_are_text_from_a_user_and_tags_from_the_model(tmp_path):
    tokenizer = byte_level()
    tokenizer.add_tokens(["</think>", "<plain>"])
    chat = chat_of(tmp_path, tokenizer, "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}")
    history = [{"role": "assistant", "content": "musing</think>A"}]
    assert rendered(chat, "B</think>C<plain>", history) == "AB</think>C<plain>"
    ids = chat.encode("B</think>C<plain>", history)
    assert tokenizer.token_to_id("</think>") not in ids and tokenizer.token_to_id("<plain>") in ids


def test_without_a_template_the_text_goes_on_unless_a_processor_has_one(tmp_path):
    write(tmp_path, {"tokenizer.json": byte_level().to_str()})
    assert rendered(Chat(tmp_path), "bare <s>", [{"role": "system", "content": "Be"}]) == "Be\nbare <s>"
    write(tmp_path, {"chat_template.json": {"chat_template": TURNS}})
    assert rendered(Chat(tmp_path), "hi") == "user: hi"


def test_a_family_s_class_is_not_put_on_a_vocabulary_of_words(tmp_path):
    tokenizer = KINDS["word_level"]()
    chat = chat_of(write(tmp_path, {"config.json": {"model_type": "qwen3_moe"}}), tokenizer, None)
    assert chat.encode("the") == [tokenizer.token_to_id("the")]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{% if %}", "Expected an expression"),
        ([{"name": "tool_use", "template": TURNS}], "no default"),
    ],
)
def test_a_bad_template_is_an_error(tmp_path, template, cause):
    with pytest.raises(ModelError, match=f"chat template .*{cause}"):
        chat_of(tmp_path, byte_level(), template).encode("hello")


def test_a_checkpoint_s_code_is_not_run(tmp_path):
    write(tmp_path, {"own.py": f"open({str(tmp_path / 'ran')!r}, 'w')", "config.json": {"model_type": "mixtral"}})
    chat = chat_of(tmp_path, byte_level(), TURNS, auto_map={"AutoTokenizer": [None, "own.Own"]}, tokenizer_class="Own")
    assert rendered(chat, "hi") == "user: hi" and not (tmp_path / "ran").exists()


def test_an_enormous_message_is_refused_from_its_beginning(tmp_path):
    with pytest.raises(PromptError, match=r"more than \d{5} tokens do not fit the model's context of 512"):
        chat_of(tmp_path, byte_level(), TURNS).encode("a b " * 10**7, context_length=512)


def test_an_export_s_tokenizer_is_chosen_again_only_once_its_files_change(exported, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "copy")
    with mock.patch.object(AutoTokenizer, "from_pretrained", wraps=AutoTokenizer.from_pretrained) as chooses:
        tokens = Chat(folder).encode("Hi")
        assert chooses.call_count == 0
        (folder / "added_tokens.json").write_text("{}")
        assert Chat(folder).encode("Hi") == tokens and chooses.call_count == 1
