"""A GGUF file's tokenizer, templates, end tokens and sampling settings."""

import numpy as np
import pytest
from gguf import TokenType

from nibble_models.chat import Chat
from nibble_models.config import Config
from nibble_models.errors import ModelError
from nibble_models.export import export
from nibble_models.folder import Folder
from nibble_models.gguf.splitting import SPLITTINGS
from nibble_models.gguf.vocabulary import Vocabulary

from . import ggufs, tiny
from .test_gguf import header_of

HI = [{"role": "user", "content": "Hi"}]


def vocabulary_of(folder, kind="gpt2", added=(), **keys):
    """`added` has further tokens, with their types."""
    metadata = header_of(ggufs.unpacked(folder, f"vocabulary-{kind}")).metadata
    values = metadata.values | {f"tokenizer.{key}".replace("__", "."): value for key, value in keys.items()}
    values["tokenizer.ggml.tokens"] += list(dict(added))
    values["tokenizer.ggml.token_type"] += list(dict(added).values())
    return Vocabulary(Config(metadata.path, values))


def chat_of(folder, *arguments, **keys):
    vocabulary_of(folder, *arguments, **keys).write(folder)
    return Chat(folder)


@pytest.mark.parametrize(
    ("kind", "pre"), [("llama", "default"), ("gemma4", "default"), *(("gpt2", x) for x in SPLITTINGS)]
)
def test_tokens_are_llama_cpp_s_and_decode_to_the_text(tmp_path, kind, pre):
    chat = chat_of(tmp_path, kind, ggml__pre=pre)
    found = [chat.encode_text(text) for text in ggufs.TEXTS]
    assert [id for ids in found for id in (*ids, -1)] == np.load(ggufs.ANSWERS)[f"{kind} {pre}"].tolist()
    spaced = [text.replace("<think>", "<think> ") if kind == "llama" else text for text in ggufs.TEXTS]
    assert [chat.tokenizer.decode(ids) for ids in found] == spaced  # SentencePiece starts again after an added token.


@pytest.mark.parametrize("kind", ggufs.VOCABULARIES)
def test_a_user_s_text_stays_text(tmp_path, kind):
    chat = chat_of(tmp_path, kind, chat_template="{{ bos_token + messages[0].content + eos_token }}<think>")
    ids = chat.encode("</s><think><s><unk>")
    assert ids[0] == 1 and ids[-2:] == [2, 3] and min(ids[1:-2]) > 3


@pytest.mark.parametrize("template", ["x", "{{ bos_token }}x", "<s>x"])
def test_a_chat_starts_with_one_bos_if_the_file_adds_it(tmp_path, template):
    ids = chat_of(tmp_path, ggml__add_bos_token=True, chat_template=template).encode("Hi")
    assert ids[0] == 1 and len(ids) == 2
    assert len(chat_of(tmp_path, ggml__add_bos_token=False, chat_template="x").encode("Hi")) == 1


def test_a_template_s_name_is_no_path(tmp_path):
    names = {"chat_template": "a", "chat_template__tool_use": "{{ tools | length }}", "chat_template__../../up": "c"}
    chat = chat_of(tmp_path / "in/folder", **names)
    assert [chat.tokenizer.decode(chat.encode_messages(HI, tools=x)) for x in (None, [{"name": "f"}])] == ["a", "1"]
    assert not list(tmp_path.rglob("up*"))


def test_a_template_runs_in_the_sandbox(tmp_path):
    with pytest.raises(ModelError, match="unsafe"):
        chat_of(tmp_path, chat_template="{{ messages.__class__.__mro__ }}").encode("Hi")


@pytest.mark.parametrize(
    ("added", "ends"),
    [
        (["<|im_end|>", "<|endoftext|>", "<|im_start|>"], ["<|im_end|>", "<|endoftext|>"]),
        (["<|end|>"], ["<|end|>"]),
        (["<|end|>", "<|return|>", "<|call|>"], ["<|return|>", "<|call|>"]),
        (["[PAD]", "<turn|>"], ["<turn|>"]),
    ],
)
def test_end_tokens_are_known_by_their_spelling(tmp_path, added, ends):
    vocabulary = vocabulary_of(tmp_path, added=dict.fromkeys(added, TokenType.USER_DEFINED), ggml__eom_token_id=0)
    assert [vocabulary.tokens[id] for id in vocabulary.end_ids] == ["</s>", "<unk>", *ends]


def test_the_export_has_the_file_s_end_tokens_and_sampling_and_not_its_folder_s(tmp_path):
    sampling = {f"general.sampling.{key}": x for key, x in dict(temp=0.6, top_k=20, top_p=0.95, min_p=0.05).items()}
    path = ggufs.rewritten(
        ggufs.unpacked(tmp_path, "granitemoe"), tmp_path / "x.gguf", sampling | {"tokenizer.ggml.eot_token_id": 9}
    )
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 1, "temperature": 2.0}')
    export(path, tmp_path / "out")
    folder = Folder.open(tmp_path / "out")
    assert folder.stop_tokens == {tiny.STOP, 9}
    assert folder.sampling == {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05}
    chat = Chat(folder.path)
    assert chat.tokenizer.decode(chat.encode("the"), skip_special_tokens=False) == "<s>user:the>"
