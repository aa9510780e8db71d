"""/v1/responses."""

import json

import openai
import pytest

from .running import NAME, say, user
from .test_chat import CALLING, CALLS, PARAMETERS, TERSE, TOOLS, Weather

FLAT_TOOLS = [{"type": "function", "strict": False} | tool["function"] for tool in TOOLS]


def test_a_response_is_the_answer_to_the_same_chat(server):
    settings, messages = {"model": NAME, "temperature": 0, "top_logprobs": 2}, [{"role": "system", "content": "Be"}]
    chat = server.client.chat.completions.create(
        messages=messages + user("Hi"), max_tokens=9, logprobs=True, **settings
    )
    settings |= {"instructions": "Be", "max_output_tokens": 9}
    whole = server.client.responses.create(input="Hi", **settings)
    events = list(
        server.client.responses.create(input=user([{"type": "input_text", "text": "Hi"}]), stream=True, **settings)
    )
    assert events[-1].type == "response.incomplete"
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == whole.output_text
    for response in (whole, events[-1].response):
        assert response.output_text == chat.choices[0].message.content
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 9)
        scores = [token.logprob for token in response.output[0].content[0].logprobs]
        assert scores == pytest.approx([token.logprob for token in chat.choices[0].logprobs.content], abs=1e-4)


def test_reasoning_text_and_calls_whole_and_streamed_and_sent_back(scripted):
    responses, request = scripted.client.responses, {"model": NAME, "input": user(say(CALLING)), "tools": FLAT_TOOLS}
    with responses.stream(**request) as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for response in (responses.create(**request), streamed):
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text, response.status) == ("Hm.", "Wait.", "completed")
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
        assert response.usage.output_tokens_details.reasoning_tokens >= 3
        results = [{"type": "function_call_output", "call_id": call.call_id, "output": say("Done")} for call in calls]
        answer = responses.create(**request | {"input": [*request["input"], *response.output, *results]})
        assert answer.output_text == "Done"
    deltas = [event for event in events if event.type == "response.function_call_arguments.delta"]
    assert "".join(event.delta for event in deltas if event.item_id == calls[1].id) == calls[1].arguments

    tools = [{"type": "function", "function": tool["function"] | {"strict": False}} for tool in TOOLS]
    chats = scripted.client.chat.completions
    message = chats.create(model=NAME, messages=request["input"], tools=tools).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": say("Done")} for call in message.tool_calls]
    chat = chats.create(model=NAME, messages=[*request["input"], message, *results], tools=tools)
    assert answer.usage.input_tokens == chat.usage.prompt_tokens


def test_an_empty_answer_is_an_empty_message(scripted):
    [message] = scripted.client.responses.create(model=NAME, input=say("")).output
    assert (message.type, message.status, message.content[0].text) == ("message", "completed", "")


def test_a_schema_and_a_named_function(server):
    request = {
        "model": NAME,
        "input": "Hi",
        "max_output_tokens": 200,
        "extra_body": {"logit_bias": TERSE["logit_bias"]},
    }
    assert isinstance(server.client.responses.parse(text_format=Weather, **request).output_parsed, Weather)
    tools = [{"type": "function", "name": name, "parameters": PARAMETERS, "strict": True} for name in "ab"]
    named = {"type": "function", "name": "b"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        [call] = server.client.responses.create(
            tools=tools, tool_choice=choice, parallel_tool_calls=False, **request
        ).output
        assert call.name == "b" and Weather.model_validate_json(call.arguments)


def test_a_failure_in_a_stream_raises(scripted):
    with pytest.raises(openai.APIError, match="not finite"):
        list(scripted.client.responses.create(model=NAME, input="fail", stream=True))
