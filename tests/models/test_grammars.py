"""Whatever tokens a grammar allows, the answer is what was asked for."""

import json
from functools import reduce
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict, Field

from nibble_models.errors import PromptError

from .callers import CALLS, FAMILIES, TOOLS, Caller, tool
from .test_tool_calls import calls_of, each_family, each_kind, expected_calls, history


class Place(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    name: Literal["</s>", "<tool_call>", "7", "", 'a "b"']
    is_near: bool = False


class Trip(BaseModel):
    model_config = Place.model_config
    note: str | None = None
    code: Annotated[str, Field(pattern="^[0-9]{2}$")]
    mode: Literal["1", "null", "<|end|>"]
    days: Annotated[int, Field(ge=1, le=9)] | Literal["all"] = 1
    stops: list[Place] = []
    is_paid: bool


def response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}


STRICT = [tool("trip", Trip.model_json_schema(), strict=True), tool("trip</s>", Place.model_json_schema())]
MODELS = {"trip": Trip, "trip</s>": Place}
NAMED = {"type": "function", "function": {"name": "trip</s>"}}


@each_family
@each_kind
def test_any_reply_that_is_allowed_is_read_as_asked(caller_of, family, markers):
    caller, random, place = (
        caller_of(family, markers),
        np.random.default_rng(0),
        response_format(Place.model_json_schema()),
    )
    for settings in ({"tool_choice": "required"}, {"tool_choice": NAMED}, {"response_format": place}):
        request = caller.request(tools=STRICT, **settings)
        for _ in range(4):
            answer = caller.answer(request, caller.ramble(request, random))
            for call in answer.tool_calls:
                MODELS[call.name].model_validate_json(call.arguments)
            if "response_format" in settings and not answer.tool_calls:
                Place.model_validate_json(answer.text)
            else:
                assert (answer.text, answer.finish_reason) == ("", "tool_calls")
            if settings.get("tool_choice") == NAMED:
                assert [call.name for call in answer.tool_calls] == ["trip</s>"]


@each_family
@each_kind
def test_a_model_s_own_way_is_allowed_where_the_choice_allows_it(caller_of, family, markers):
    caller, reply = caller_of(family, markers), FAMILIES[family].reply
    text = "<|channel|>final<|message|>" * (family == "gpt-oss") + "No <tool, then."
    strict = [tool(**each["function"], strict=True) for each in TOOLS]
    only_clock = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    for settings, may_call, may_speak in (
        ({"tools": TOOLS, "tool_choice": "required"}, True, False),
        ({"tools": strict}, True, True),
        ({"tools": TOOLS, "tool_choice": only_clock}, False, True),
        ({"tools": TOOLS, "tool_choice": "none", "prompt": history(CALLS, [])}, False, True),
    ):
        request = caller.request(**settings)
        assert (caller.allows(request, reply), caller.allows(request, text)) == (may_call, may_speak), settings
        assert not may_call or calls_of(caller.answer(request, reply)) == expected_calls(family)
    request = caller.request(tools=strict)
    assert caller.allows(request, f"So: {reply}") or family == "gpt-oss"
    assert not caller.allows(request, reply.replace("city", "town"))


@each_kind
@pytest.mark.parametrize(("opened", "start"), [("", "<think>"), ("<think>\n", ""), ("<think></think>", None)])
def test_a_schema_waits_for_the_reasoning_to_end(tmp_path, markers, opened, start):
    tags = ["<think>", "</think>"] * (markers != "split")
    caller = Caller(tmp_path, "{# </think> #}{{ messages[0].content }}" + opened, tags, markers == "special")
    request, reply = caller.request(response_format={"type": "json_object"}), f"{start or ''}Hm {{ </think>\n\n"
    assert caller.allows(request, reply + '{"a": 1}') == (start is not None)
    assert caller.allows(request, "{}") == (start != "")
    assert not any(caller.allows(request, reply + rest) for rest in ("", "[]", "So {}", "{} "))


def test_a_schema_does_not_wait_where_reasoning_is_switched_off(tmp_path):
    caller = Caller(tmp_path, "{{ 'Use <think></think>.' if thinking }}Hi")
    for effort, waits in ((None, False), ("high", True)):
        request = caller.request(response_format={"type": "json_object"}, reasoning_effort=effort)
        assert caller.allows(request, "<think>Hm</think>{}") == waits


def test_tags_that_only_the_vocabulary_has_are_no_way_around_a_call(caller_of):
    caller, reply = caller_of("qwen3"), FAMILIES["qwen3"].reply
    assert not caller.allows(caller.request(tools=TOOLS, tool_choice="required"), f"<think>Hm</think>{reply}")


def test_a_misspelled_opening_is_followed_by_a_sound_call(caller_of):
    caller, calls = caller_of("granite3"), FAMILIES["granite3"].reply.removeprefix("<|tool_call|>")
    request = caller.request(tools=TOOLS)
    for opening in ("<tool_call>", "So: <function_call>"):
        assert caller.allows(request, opening + calls)
        assert not caller.allows(request, opening + calls.replace('"name"', '"label"'))
    assert caller.allows(request, "[1] <tool_call")


def test_a_schema_waits_for_the_final_channel(caller_of):
    caller, thought = caller_of("gpt-oss"), "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
    request = caller.request(response_format={"type": "json_object"})
    assert caller.allows(request, thought + "<|channel|>final<|message|>{}")
    assert not any(caller.allows(request, thought + rest) for rest in ("", "<|channel|>final<|message|>So"))
    assert caller.allows(caller.request("Plain text", response_format={"type": "json_object"}), "{}")


def test_a_schema_s_text_is_text_even_where_it_spells_a_call(caller_of):
    caller, value = caller_of("nemotron2"), "</s><TOOLCALL>[]</TOOLCALL>"
    request = caller.request(tools=TOOLS, response_format=response_format({"const": value}))
    assert not caller.allows(request, json.dumps(value))
    assert caller.allows(request, tokens := caller.chat.encode_text(json.dumps(value)))
    assert json.loads(caller.answer(request, tokens).text) == value


def chain(count, link=lambda reference: reference):
    definitions = {f"d{index}": link({"$ref": f"#/$defs/d{index + 1}"}) for index in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{count}": {"type": "integer"}}}


def test_the_longest_chain_of_references_is_enforced(caller_of):
    caller = caller_of("qwen3")
    schema = chain(16, lambda link: reduce(lambda inner, _: {"items": inner}, range(55), link))
    assert caller.allows(caller.request(response_format=response_format(schema)), "[[]]")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"type": "string", "pattern": "(?=a)"}, "cannot be enforced"),
        ({"type": "whole"}, "whole"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "cannot be enforced"),
        ({"$ref": "other.json"}, "must point into its own schema"),
        ({"$ref": "#/$defs/none"}, r"cannot be enforced|must point into \$defs"),
        ({"description": "a" * 100_000}, "at most 100000 characters"),
        (chain(400), "may add up to at most 1000"),
        (chain(150, lambda link: reduce(lambda inner, _: {"items": inner}, range(50), link)), "may add up to"),
        ({"properties": {f"a{index}": {} for index in range(501)}}, "at most 500 properties"),
    ],
)
@pytest.mark.parametrize("family", ["qwen3", "glm"])
def test_a_schema_that_cannot_be_enforced_is_refused_unless_a_tool_is_not_strict(caller_of, family, schema, cause):
    caller, parameters = caller_of(family), {"type": "object", "properties": {"a": schema}, "required": ["a"]}
    caller.folder.context_length = 10**6
    for settings in ({"response_format": response_format(schema)}, {"tools": [tool("f", parameters, strict=True)]}):
        with pytest.raises(PromptError, match=cause):
            caller.request(**settings)
    request = caller.request(tools=[tool("f", parameters)], tool_choice="required", parallel_tool_calls=False)
    [(name, arguments)] = calls_of(caller.answer(request, caller.ramble(request, np.random.default_rng(0))))
    assert (name, list(arguments)) == ("f", ["a"])
