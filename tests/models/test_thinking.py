"""Reasoning between tags: parted from the answer, and given back to the template."""

import pytest
from tokenizers import AddedToken

from nibble_models.errors import PromptError
from nibble_models.reply import Reply

from .test_prompts import chat_of
from .vocabularies import byte_level

_TURNS = "{% for m in messages %}<|user|>{{ m.role }}\n@<|end|>{% endfor %}<|user|>assistant\n"
_ANSWER = "{{ m.content.split('</think>')[-1] }}"
_OFF = "enable_thinking is false"
# Each has the habits of the family that it is named for.
TEMPLATES = {
    "qwen3": _TURNS.replace("@", _ANSWER) + f"{{{{ '<think>\\n\\n</think>\\n\\n' if {_OFF} }}}}",
    "qwen3.5": _TURNS.replace("@", _ANSWER) + f"{{{{ '<think>\\n\\n</think>\\n\\n' if {_OFF} else '<think>\\n' }}}}",
    "glm": _TURNS.replace("@", "{{ '</think>' if m.role == 'assistant' }}" + _ANSWER)
    + f"{{{{ '</think>' if {_OFF} else '<think>' }}}}",
    "ernie": _TURNS.replace("@", "<response>" + _ANSWER + "</response>") + "{{ '<think>\\n' }}",
    "granite": "{{ 'Use <think></think> and <response></response>' if thinking }}" + _TURNS.replace("@", _ANSWER),
    "granite3.2": "{{ 'Here is my thought process: Here is my response:' if thinking }}"
    + _TURNS.replace("@", "{{ m.content }}"),
    "gemma": _TURNS.replace("@", "{{ m.content.split('<channel|>')[-1] }}")
    + "{{ '<|channel>thought\\n<channel|>' if not enable_thinking }}",
    "plain": _TURNS.replace("@", "{{ m.content }}"),
}
ON, OFF = {"enable_thinking": True, "thinking": True}, {"enable_thinking": False, "thinking": False}
QUESTION = [{"role": "user", "content": "Hi <think>"}]


def chat_for(folder, family, tags="added"):
    tokenizer = byte_level()
    if family == "gemma":
        tokenizer.add_special_tokens(["<|channel>", "<channel|>"])
    elif family != "plain" and tags != "split":
        tokenizer.add_tokens([AddedToken(tag, special=tags == "special") for tag in ("<think>", "</think>")])
    return chat_of(folder, tokenizer, TEMPLATES[family])


def parts(chat, variables, text, stops=()):
    prompt = chat.encode_messages(QUESTION, variables=variables)
    reply = Reply(chat.vocabulary, prompt, stops, chat.turns(variables).tags)
    pieces = [reply.add(token) for token in chat.tokenizer.encode(text).ids if not reply.is_stopped]
    answer, reasoning = map("".join, zip(*pieces, reply.finish(), strict=True))
    return reasoning, answer


@pytest.mark.parametrize("tags", ["added", "special", "split"])
@pytest.mark.parametrize(
    ("family", "variables", "reply", "reasoning", "answer"),
    [
        ("qwen3", {}, "<think>\nhm é\n\nso\n</think>\n\n7 猫\n", "hm é\n\nso", "7 猫\n"),
        ("qwen3", {}, "\n<think></think>7", "", "7"),
        ("qwen3", {}, " <thin", "", " <thin"),
        ("qwen3", {}, "<think>a < b </thin", "a < b </thin", ""),
        ("qwen3", {}, "<think>hm</think><response>7</response>", "hm", "<response>7</response>"),
        ("qwen3.5", {}, "hm\n</think>\n\n7", "hm", "7"),
        ("qwen3.5", {}, "<think>\nhm\n</think>\n\n7", "hm", "7"),
        ("qwen3.5", {}, "cut sho", "cut sho", ""),
        ("qwen3.5", OFF, "7", "", "7"),
        ("glm", {}, "hm</think>7", "hm", "7"),
        ("glm", OFF, "7", "", "7"),
        ("ernie", {}, "hm\n</think>\n\n<response>\na </response> b\n</response>\n", "hm", "a </response> b"),
        ("ernie", {}, "hm\n</think>\n7 </response>", "hm", "7 </response>"),
        ("ernie", {}, "hm</think><response>7 </resp", "hm", "7 </resp"),
        ("granite", ON, "<think>hm</think><response>7</response>", "hm", "7"),
        ("granite", {}, "7", "", "7"),
        ("granite3.2", ON, "Here is my thought process: hm\nHere is my response: 7", "hm", "7"),
        ("granite3.2", {}, "Here is my thought process: hm", "", "Here is my thought process: hm"),
        ("gemma", ON, "<|channel>thought\nthoughts\n<channel|>7", "thoughts", "7"),
        ("gemma", ON, "thought\n7 <think>", "", "thought\n7 <think>"),
        ("gemma", {}, "7<channel|>", "", "7"),
        ("gemma", {}, "7<|channel>thought\nhm<channel|>8", "hm", "78"),
        ("plain", {}, "<think>hm</think>7", "", "<think>hm</think>7"),
    ],
)
def test_reasoning_is_apart_from_the_answer(tmp_path, tags, family, variables, reply, reasoning, answer):
    assert parts(chat_for(tmp_path, family, tags), variables, reply) == (reasoning, answer)


@pytest.mark.parametrize("tags", ["added", "split"])
def test_an_answer_may_mention_the_tags_and_a_stop_ends_only_the_answer(tmp_path, tags):
    chat, mention = chat_for(tmp_path, "qwen3", tags), "Write <think>x</think> first."
    assert parts(chat, {}, mention) == ("", mention)
    assert parts(chat, {}, f"<think>hm</think>{mention}") == ("hm", mention)
    assert parts(chat, OFF, "<think> opens it.") == ("", "<think> opens it.")
    assert parts(chat, {}, "<think>a. b</think>c. d", stops=["."]) == ("a. b", "c")


@pytest.mark.parametrize(
    ("family", "variables", "rewritten"),
    [("qwen3", {}, ""), ("qwen3", OFF, "<think>\n\n</think>\n\n"), ("qwen3.5", {}, "<think>\n"), ("glm", OFF, "")],
)
def test_the_end_of_a_prompt_that_the_next_turn_drops_is_known(tmp_path, family, variables, rewritten):
    chat = chat_for(tmp_path, family)
    prompt = chat.encode_messages(QUESTION, variables=variables)
    assert chat.tokenizer.decode(prompt[len(prompt) - chat.turns(variables).rewritten_of(prompt) :]) == rewritten
    assert chat.turns(variables).rewritten_of(chat.encode_text("Some other text, of some length")) == 0


@pytest.mark.parametrize(("family", "reply"), [("qwen3", "<think>hm</think>7"), ("gemma", "<|channel>hm<channel|>7")])
def test_a_template_finds_the_reasoning_in_an_earlier_reply(tmp_path, family, reply):
    chat = chat_for(tmp_path, family, "special")
    whole, answer = (chat.encode("More", [{"role": "assistant", "content": text}]) for text in (reply, "7"))
    assert whole == answer


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_reasoning_reaches_the_template_by_either_name(tmp_path, key):
    chat = chat_of(tmp_path, byte_level(), "{{ messages[0].reasoning }} {{ messages[0].reasoning_content }}")
    assert chat.tokenizer.decode(chat.encode("a", [{"role": "assistant", "content": "7", key: "hm"}])) == "hm hm"


def test_the_switch_is_the_template_s_own(tmp_path):
    assert chat_for(tmp_path / "a", "glm").thinking_switch(False) == {"enable_thinking": False}
    assert chat_for(tmp_path / "b", "granite").thinking_switch(True) == {"thinking": True}
    with pytest.raises(PromptError, match="has no switch for reasoning"):
        chat_for(tmp_path / "c", "ernie").thinking_switch(False)
