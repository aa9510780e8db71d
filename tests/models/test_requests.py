"""Whatever JSON a client sends is either a request or a PromptError."""

import copy
import json
import math
import pickle
from random import Random

import pytest

from nibble_models.errors import PromptError
from nibble_models.stops import Stops

from .callers import CALLS, HELLO, TOOLS, Caller, tool
from .test_grammars import NAMED, STRICT, response_format
from .test_prompts import TURNS, chat_of
from .test_tool_calls import history
from .vocabularies import KINDS, random_text


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


ODD = [None, True, -1, 0.5, 10**400, 1e308, math.nan, "", "x", "\ud800", "9" * 5000, [], [[]], [{}], {}, {"type": {}}]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("family", ["qwen3.5", "gemma", "granite3", "gpt-oss"])
def test_no_value_in_any_place_raises_anything_else(caller_of, family):
    caller, random = caller_of(family), Random(0)
    usual = {
        "prompt": [{"role": "developer", "content": [{"type": "text", "text": "a"}]}, *history(CALLS, [("clock", "")])],
        "tools": STRICT,
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED, tool("trip")]}},
        "parallel_tool_calls": True,
        "response_format": response_format({"type": "object"}),
        "reasoning_effort": "low" if family == "gpt-oss" else "none",
        "chat_template_kwargs": {"mood": "calm"},
        "logit_bias": {"1": 1},
        "stop": ["a"],
        "stop_token_ids": [1],
    } | dict.fromkeys(("temperature", "top_k", "seed", "max_tokens", "logprobs"), 1)
    assert pickle.loads(pickle.dumps(caller.request(**usual))) == caller.request(**usual)
    for _ in range(100):
        settings = copy.deepcopy(usual)
        holder, key = random.choice(list(places(settings)))
        if isinstance(holder, dict) and random.random() < 0.2:
            holder[random.choice(["\ud800", "9" * 5000, "$ref"])] = holder.pop(key)
        else:
            holder[key] = random.choice([*ODD, nested(5000)])
        try:
            caller.request(**settings)
        except PromptError as error:
            assert len(str(error).encode()) < 700


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tools": [tool("f"), tool("f")]}, "the same name"),
        ({"tools": [{"type": "web_search"}]}, "of type function"),
        ({"tools": [tool("f", {"default": nested(70)})]}, "nested at most 64 deep"),
        ({"tools": [tool("f", {"enum": [0] * 10**6})]}, "at most 200000 keys and values"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": NAMED}, "not among the tools"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos is set"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "has no 'schema'"),
        ({"reasoning_effort": "high"}, "has no means"),
        ({"chat_template_kwargs": {"messages": []}}, "may not set messages"),
        ({"chat_template_kwargs": {"eos_token": ""}}, "may not set eos_token"),
        ({"prompt": HELLO * 5000}, "at most 4096 messages"),
        ({"prompt": [{"role": "wizard", "content": ""}]}, "role must be one of"),
        ({"prompt": history([("f", "{")], [])}, "are not JSON"),
        ({"prompt": history([("f", '{"a": NaN}')], [])}, "only JSON values"),
        ({"prompt": history([("f", json.dumps({"a": "a b" * 10**6}))], [])}, "more than .* tokens do not fit"),
    ],
)
def test_a_fault_is_named(caller_of, settings, cause):
    with pytest.raises(PromptError, match=cause):
        caller_of("qwen3", "added").request(**settings)


def test_reasoning_effort_is_set_by_the_template_s_own_means(tmp_path, caller_of):
    assert caller_of("gpt-oss").prompt(reasoning_effort="high").startswith("Reasoning: high")
    switched = Caller(tmp_path, "{{ '<think>' if enable_thinking else '</think>' }}")
    assert [switched.prompt(reasoning_effort=effort) for effort in ("none", "high")] == ["</think>", "<think>"]
    for caller, effort in ((switched, "low"), (caller_of("gpt-oss"), "none"), (caller_of("gpt-oss"), "minimal")):
        with pytest.raises(PromptError, match="takes only"):
            caller.request(reasoning_effort=effort)
    with pytest.raises(PromptError, match="contradicts enable_thinking"):
        switched.request(reasoning_effort="none", chat_template_kwargs={"enable_thinking": True})


def test_text_is_shown_once_it_is_known_to_come_before_every_stop():
    random = Random(0)

    def word(longest):
        return "".join(random.choices("abc", k=random.randint(1, longest)))

    for _ in range(2000):
        texts = [word(6) for _ in range(random.randint(1, 5))]
        stops, whole, shown = Stops(texts), "", ""
        while not stops.is_met and len(whole) < 40:
            whole += (piece := word(3))
            shown += stops.add(piece)
            starts = [whole.index(text) for text in texts if text in whole]
            begun = [at for at in range(len(whole) + 1) if any(text.startswith(whole[at:]) for text in texts)]
            assert (shown, stops.is_met) == (whole[: min(starts or begun)], bool(starts))


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback"])
def test_the_bytes_of_a_text_s_tokens_are_its_own(tmp_path, kind):
    chat, random = chat_of(tmp_path, KINDS[kind](), TURNS), Random(0)
    for text in (f"a{random_text(random, ('</s>',))}" for _ in range(100)):
        tokens = chat.tokenizer.encode(text, add_special_tokens=False).ids
        assert b"".join(map(chat.token_bytes, tokens)).removeprefix(b" ") == text.encode()
    assert chat.token_text(10**6) == ""
