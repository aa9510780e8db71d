"""Bad input, and callers that are not welcome."""

import copy
import json
import random
import socket

import openai
import pytest
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chats
from openai.types.responses import response_create_params as responses

from onnxruntime_ep_nibble.server.chat import ChatBody
from onnxruntime_ep_nibble.server.completions import CompletionsBody
from onnxruntime_ep_nibble.server.responses_body import ResponsesBody

from .conftest import KEY
from .running import PATIENCE, error_of, eventually, say, user
from .test_chat import PARAMETERS, TOOLS

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
GOOD = {
    CHAT: {"messages": user("A secret"), "max_tokens": 2},
    TEXT: {"prompt": "A secret", "max_tokens": 2},
    RESPONSES: {"input": "A secret", "max_output_tokens": 2},
}


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": value}}}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("route", "ours", "theirs", "refused"),
    [
        (
            CHAT,
            ChatBody,
            chats.CompletionCreateParamsStreaming,
            "audio function_call functions moderation web_search_options",
        ),
        (TEXT, CompletionsBody, completions.CompletionCreateParamsStreaming, ""),
        (
            RESPONSES,
            ResponsesBody,
            responses.ResponseCreateParamsStreaming,
            "access_programs background_options context_management conversation image max_tool_calls moderation "
            "previous_response_id prompt",
        ),
    ],
)
def test_each_field_of_the_client_is_declared_or_refused_by_name(server, route, ours, theirs, refused):
    assert theirs.__annotations__.keys() - ours.model_fields.keys() == set(refused.split())
    for name in [*refused.split(), "unheard_of"]:
        error = error_of(server.ask(route, GOOD[route] | {name: "x"}), 400)
        assert error["param"] == name and name in error["message"]
    assert server.ask(route, dict.fromkeys(theirs.__annotations__) | GOOD[route]).status == 200


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "king", "content": "Hi"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"content": "Hi"}]}, "messages[0].role"),
        (CHAT, {"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])}, "messages[0].content[0]"),
        (CHAT, {"messages": user("raise")}, "the template refuses it"),
        (CHAT, {"messages": user("\ud800")}, "not JSON"),
        (CHAT, {"messages": user("x" * 40000)}, "context"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"temperature": float("nan")}, "not JSON"),
        (CHAT, {"temperature": "1"}, "temperature"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"n": 129}, "128"),
        (CHAT, {"n": True}, "n"),
        (CHAT, {"stop": ["x"] * 33}, "32"),
        (CHAT, {"stop": "x" * 257}, "256"),
        (CHAT, {"logit_bias": {"258": 1}}, "vocabulary"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"top_logprobs": 21, "logprobs": True}, "20"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"verbosity": "low"}, "verbosity"),
        (CHAT, {"min_tokens": 4}, "min_tokens"),
        (CHAT, {"stream_options": {"other": 1}}, "stream_options.other"),
        (CHAT, {"tool_choice": "required"}, "tool"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        (CHAT, schema(nested(70)), "64 levels"),
        (CHAT, schema({"type": "nothing"}), "schema"),
        (CHAT, schema({"$ref": "other.json"}), "schema"),
        (TEXT, {"prompt": []}, "empty"),
        (TEXT, {"prompt": [1, "x"]}, "prompt"),
        (TEXT, {"prompt": user("Hi")}, "prompt"),
        (TEXT, {"prompt": [258]}, "vocabulary"),
        (TEXT, {"prompt": [1] * 32768}, "context"),
        (TEXT, {"prompt": ["x"] * 3, "n": 100}, "256"),
        (TEXT, {"prompt": [1] * 1000, "n": 128, "echo": True, "logprobs": 20}, "2097152"),
        (TEXT, {"suffix": "x"}, "suffix"),
        (TEXT, {"best_of": 2}, "best_of"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "input[0]"),
        (RESPONSES, {"input": [{"type": "reasoning", "encrypted_content": "x"}]}, "encrypted_content"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"truncation": "auto"}, "truncation"),
    ],
)
def test_a_bad_field_is_refused_before_a_stream_starts(server, route, fields, cause):
    error = error_of(server.ask(route, GOOD[route] | {"stream": True} | fields), 400)
    assert cause in error["message"] and error["type"] == "invalid_request_error", error
    assert (error["code"] == "context_length_exceeded") == (cause == "context")


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b"\xff\xfe", b"[" * 100000], ids=len)
def test_a_body_that_is_no_json_object(server, body):
    error_of(server.ask(CHAT, body), 400)


def test_unknown_models_routes_and_methods(server):
    assert error_of(server.ask(CHAT, GOOD[CHAT] | {"model": "other"}), 404)["code"] == "model_not_found"
    error_of(server.ask("/v1/embeddings", {}), 404)
    error_of(server.ask(CHAT), 405)
    error_of(server.ask("/health", {}), 405)
    error_of(server.ask(CHAT, GOOD[CHAT], Content_Type="text/plain"), 415)


def test_damaged_requests_never_give_a_500_and_no_prompt_is_logged(server):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    common = {"temperature": 1, "top_k": 3, "seed": 1, "stop": ["x"], "logit_bias": {"1": 1}, "stop_token_ids": [1]}
    bodies = {
        CHAT: {
            "messages": [*user([{"type": "text", "text": "A secret"}]), {"role": "assistant", "tool_calls": [call]}],
            "tools": TOOLS[:1],
            "tool_choice": {"type": "function", "function": {"name": "look"}},
            "chat_template_kwargs": {"enable_thinking": False},
        },
        TEXT: {"prompt": ["A secret", [1]], "echo": True, "logprobs": 1, "n": 2},
        RESPONSES: {
            "input": [*user("A secret"), {"type": "function_call", "call_id": "1"} | call["function"]],
            "text": {"format": {"type": "json_schema", "name": "a", "schema": PARAMETERS}},
        },
    }
    junk = [
        None,
        True,
        0,
        -1,
        2**31,
        2**70,
        10**400,
        1e308,
        1e-320,
        "",
        "A secret",
        "\0",
        [],
        [[]],
        [None],
        {},
        {"": {}},
    ]

    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from places(value[key])

    draws, statuses = random.Random(0), set()
    for _ in range(400):
        route = draws.choice(list(bodies))
        body = copy.deepcopy(bodies[route] | common | {"stream": draws.random() < 0.5})
        parent, key = draws.choice(list(places(body)))
        parent[key] = draws.choice(junk)
        response = server.ask(route, GOOD[route] | body)
        assert response.status in (200, 400) and "server_error" not in response.text, (body, response.text)
        statuses.add(response.status)
    assert statuses == {200, 400} and eventually(server.is_idle)
    assert "secret" not in server.log() and "Unexpected" not in server.log(), server.log()


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_large_body(scripted, is_chunked):
    body = json.dumps({"prompt": "x" * (8 << 20)}).encode()
    error_of(scripted.ask(TEXT, iter([body]) if is_chunked else body, Connection="close"), 413)


def test_a_request_larger_than_the_engines_socket_takes_at_once(server):
    body = {"prompt": [[257] * 30000] * 16, "max_tokens": 0}
    assert json.loads(server.ask(TEXT, body).text)["usage"]["prompt_tokens"] == 480000


def test_endless_headers(scripted):
    with pytest.raises(ConnectionError), socket.create_connection(("127.0.0.1", scripted.port), PATIENCE) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nLong: " + b"x" * (64 << 20))


def test_an_offer_of_http_2_is_passed_over(scripted):
    assert scripted.ask(CHAT, GOOD[CHAT], Connection="Upgrade, HTTP2-Settings", Upgrade="h2c").status == 200


def test_a_full_queue(scripted):
    error_of(scripted.ask(TEXT, {"prompt": "hold", "n": 5}), 400)
    with scripted.chat("hold", n=3, stream=True):
        error_of(scripted.ask(TEXT, {"prompt": "hold", "n": 2}), 429)
        with scripted.chat("hold", stream=True), pytest.raises(openai.RateLimitError):
            assert scripted.ask("/health").status == 200
            scripted.chat("hold")
    eventually(lambda: scripted.ask(TEXT, {"prompt": say("Hi"), "n": 4}).status == 200)


@pytest.mark.parametrize("given", [None, "Bearer", f"Bearer {KEY}x", f"Basic {KEY}", "Bearer é"])
def test_all_but_health_needs_the_key(scripted, given):
    for route in ("/v1/models", "/metrics"):
        assert error_of(scripted.ask(route, Authorization=given), 401)["code"] == "invalid_api_key"
    error_of(scripted.ask(CHAT, GOOD[CHAT], Authorization=given), 401)
    assert scripted.ask("/health", Authorization=given).status == 200 and KEY not in scripted.log()


def test_pages_of_other_origins(server, scripted):
    for origin in ("http://page.test:3000", "null", "http://127.0.0.1:1", f"http://localhost.page.test:{server.port}"):
        for response in (
            server.ask(CHAT, GOOD[CHAT], Origin=origin),
            server.ask(CHAT, method="OPTIONS", Origin=origin),
        ):
            assert error_of(response, 403) and "access-control-allow-origin" not in response.headers
    page = {"Origin": "http://page.test:3000"}
    asking = {"Access_Control_Request_Method": "POST", "Authorization": None}
    for response in (scripted.ask(CHAT, method="OPTIONS", **page, **asking), scripted.ask(CHAT, GOOD[CHAT], **page)):
        assert (response.status, response.headers["access-control-allow-origin"]) == (200, page["Origin"])


def test_names_that_a_page_could_have_pointed_here(server, scripted):
    for host in ("nibble.test", "localhost.page.test:80", "127.0.0.1.page.test", "page.test@localhost", ""):
        error_of(server.ask("/v1/models", Host=host), 403)
    for host in ("localhost", "LOCALHOST.:1", "[::1]:8000", "127.0.0.1", "nibble.test:80"):
        assert scripted.ask("/v1/models", Host=host).status == 200
