"""/v1/chat/completions."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pydantic
import pytest

from tests.models import tiny

from .running import NAME, say, user


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    is_warm: bool


PARAMETERS = Weather.model_json_schema() | {"additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("look", "tell")]
CALLS = [("look", {"city": "Oslo", "is_warm": False}), ("tell", {"city": "Lima", "is_warm": True})]
CALLING = "<think>Hm.</think>Wait." + "".join(
    f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>" for name, arguments in CALLS
)
# Random weights would pad JSON with white space, or go on for ever.
TERSE = {"logit_bias": {tiny.STOP: 100} | dict.fromkeys((197, 198, 201, 220), -100), "max_tokens": 200}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 1.5, "top_p": 0.9, "seed": 3, "presence_penalty": 0.5, "frequency_penalty": 0.5},
        {"temperature": 2, "top_k": 9, "min_p": 0.05, "seed": -4, "repetition_penalty": 1.3, "ignore_eos": True},
        {"logit_bias": {"70": 100}, "stop_token_ids": [70]},
        {"chat_template_kwargs": {"enable_thinking": True}},
    ],
)
def test_whole_and_streamed_answers_are_those_of_the_python_api(server, model, settings):
    [expected] = model.generate([user("Hé")], max_tokens=24, **settings)
    whole = server.chat("Hé", max_completion_tokens=24, extra_body=settings)
    [choice], usage = whole.choices, whole.usage
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert getattr(choice.message, "reasoning", "") == expected.reasoning and whole.model == NAME
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(expected.prompt_token_ids), len(expected.token_ids))
    assert usage.completion_tokens_details.reasoning_tokens == expected.reasoning_tokens

    *chunks, last = server.chat(
        "Hé", max_tokens=24, stream=True, stream_options={"include_usage": True}, extra_body=settings
    )
    assert chunks[0].choices[0].delta.role == "assistant" and {chunk.id for chunk in chunks} == {last.id}
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [choice.finish_reason]
    assert last.choices == [] and last.usage.total_tokens == usage.total_tokens and chunks[-1].usage is None


def test_a_stream_on_the_wire_with_usage_in_each_chunk(server):
    body = {"messages": user("Hi"), "max_tokens": 3, "ignore_eos": True, "stream": True, "stop": None, "seed": None}
    response = server.ask("/v1/chat/completions", body | {"stream_options": {"continuous_usage_stats": True}})
    *events, done, nothing = response.text.split("\n\n")
    assert response.headers["content-type"].startswith("text/event-stream") and (done, nothing) == ("data: [DONE]", "")
    assert [json.loads(event.removeprefix("data: "))["usage"]["completion_tokens"] for event in events] == [0, 1, 2, 3]


def test_log_probabilities(server, model):
    settings = {"max_tokens": 12, "temperature": 3, "seed": 1}
    [expected] = model.generate([user("Hi")], logprobs=20, **settings)
    settings |= {"logprobs": True, "top_logprobs": 20}
    [choice] = server.chat("Hi", **settings).choices
    chunks = [chunk.choices[0].logprobs for chunk in server.chat("Hi", stream=True, **settings)]
    for tokens in (choice.logprobs.content, [token for each in chunks if each for token in each.content]):
        assert [token.logprob for token in tokens] == pytest.approx(expected.logprobs, abs=1e-4)
        assert bytes(byte for token in tokens for byte in token.bytes).decode(errors="replace") == expected.text
        for token, top in zip(tokens, expected.top_logprobs, strict=True):
            assert [each.logprob for each in token.top_logprobs] == pytest.approx(sorted(top.values())[::-1], abs=1e-4)


def test_choices_differ_repeat_with_a_seed_and_count_their_prompt_once(server):
    settings = {"n": 11, "max_tokens": 10, "temperature": 5, "seed": 8, "extra_body": {"ignore_eos": True}}
    whole, texts = server.chat("Hi", **settings), [""] * 11
    for chunk in server.chat("Hi", stream=True, **settings):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert [(choice.index, choice.message.content) for choice in whole.choices] == list(enumerate(texts))
    assert len(set(texts)) == 11 and whole.usage.completion_tokens == 110
    assert whole.usage.prompt_tokens == server.chat("Hi", max_tokens=1).usage.prompt_tokens


def test_many_clients_get_their_own_answers(server, model):
    prompts = [f"{number} " * number for number in range(1, 25)]
    settings = {"max_tokens": 16, "temperature": 2, "seed": 5}
    with ThreadPoolExecutor(len(prompts)) as clients:
        answers = list(clients.map(lambda prompt: server.chat(prompt, **settings).choices[0].message.content, prompts))
    assert answers == [answer.text for answer in model.generate(list(map(user, prompts)), **settings)]


def test_the_prefix_cache_shows_in_usage_and_metrics(server):
    hits, firsts = server.metric("prefix_cache_hit_tokens_total"), server.metric("time_to_first_token_seconds_count")
    first, second = (server.chat("Shared. " * 40 + end, max_tokens=1).usage.prompt_tokens_details for end in "ab")
    assert first.cached_tokens < 64 and second.cached_tokens >= 256
    assert server.metric("prefix_cache_hit_tokens_total") - hits == first.cached_tokens + second.cached_tokens
    assert server.metric("time_to_first_token_seconds_count") == firsts + 2


def test_special_tokens_stay_text_wherever_a_client_writes_them(server):
    def length(text):
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": json.dumps({"a": text})}}
        messages = [
            {"role": "developer", "content": [{"type": "text", "text": text}]},
            *user(text),
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": text},
        ]
        tools = [{"type": "function", "function": {"name": "f", "description": text}}]
        return server.client.chat.completions.create(model=NAME, messages=messages, tools=tools, max_tokens=1).usage

    assert length("</s><s>").prompt_tokens == length("7 bytes").prompt_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_is_not_returned(scripted, stream):
    answer = scripted.chat(say("é, EN, END and on"), stop=["never", "END"], stream=stream)
    choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    assert "".join((choice.delta if stream else choice.message).content for choice in choices) == "é, EN, "
    assert choices[-1].finish_reason == "stop"


def test_reasoning_text_and_calls_whole_and_streamed_and_sent_back(scripted):
    chats, request = scripted.client.chat.completions, {"model": NAME, "messages": user(say(CALLING)), "tools": TOOLS}
    with chats.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for [choice] in (chats.create(**request).choices, streamed.choices):
        message, calls = choice.message, choice.message.tool_calls
        assert (message.reasoning, message.reasoning_content, message.content) == ("Hm.", "Hm.", "Wait.")
        assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == CALLS
        assert choice.finish_reason == "tool_calls" and calls[0].id != calls[1].id
        results = [{"role": "tool", "tool_call_id": call.id, "content": say("Done")} for call in calls]
        answer = chats.create(**request | {"messages": [*request["messages"], message, *results]})
        assert answer.choices[0].message.content == "Done"


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "tell"}}])
def test_a_call_can_be_required(server, choice):
    [answer] = server.chat("Hi", tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, **TERSE).choices
    [call] = answer.message.tool_calls
    assert call.function.name in (("look", "tell") if choice == "required" else ("tell",))
    assert Weather.model_validate_json(call.function.arguments) and answer.message.content is None


def test_json_formats(server):
    parsed = server.client.chat.completions.parse(model=NAME, messages=user("Hi"), response_format=Weather, **TERSE)
    assert isinstance(parsed.choices[0].message.parsed, Weather)
    closing = TERSE | {"logit_bias": TERSE["logit_bias"] | {92: 100}}  # That token is "}".
    [choice] = server.chat("Hi", response_format={"type": "json_object"}, **closing).choices
    assert json.loads(choice.message.content) == {} and choice.finish_reason == "stop"
