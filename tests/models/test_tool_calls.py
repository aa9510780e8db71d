"""Tool calls: out of a reply, and back into a prompt."""

import json

import pytest

from nibble_models.errors import PromptError

from .callers import CALLS, FAMILIES, HELLO, TOOLS, Caller, tool

each_family = pytest.mark.parametrize("family", FAMILIES)
each_kind = pytest.mark.parametrize("markers", ["special", "added", "split"])
_NEXT = "<|end|><|start|>assistant"


def calls_of(answer):
    return [(call.name, json.loads(call.arguments)) for call in answer.tool_calls]


def expected_calls(family):
    return [(name, json.loads(text)) for name, text in CALLS[: 1 if family in ("gpt-oss", "llama") else 2]]


@each_family
@each_kind
def test_calls_are_apart_from_the_text_before_them(caller_of, family, markers):
    caller = caller_of(family, markers)
    request = caller.request(tools=TOOLS, stop=["8001"])
    lead = f"<|channel|>commentary<|message|>Let me <see>.{_NEXT}" if family == "gpt-oss" else "Let me <see>.\n"
    for before, text in (("", ""), (lead, "Let me <see>.")):
        answer = caller.answer(request, before + FAMILIES[family].reply)
        assert (answer.text, calls_of(answer), answer.finish_reason) == (text, expected_calls(family), "tool_calls")
        assert [call.index for call in answer.tool_calls] == list(range(len({call.id for call in answer.tool_calls})))
    assert (request.grammar is None) == (family != "granite3")
    plain = caller.answer(request, " [No {tool} <tool_ \n")
    assert (plain.text, plain.tool_calls, plain.finish_reason) == (" [No {tool} <tool_ \n", [], "stop")


@each_family
def test_a_call_that_is_cut_off_is_text(caller_of, family):
    caller = caller_of(family, "added")
    request, tokens = caller.request(tools=TOOLS), caller.tokens(FAMILIES[family].reply)
    for end in range(1, len(tokens)):
        answer, written = caller.answer(request, tokens[:end], is_cut=True), caller.chat.tokenizer.decode(tokens[:end])
        assert answer.finish_reason == "length" and calls_of(answer) == expected_calls(family)[: len(answer.tool_calls)]
        if family == "gpt-oss":
            assert answer.text.endswith(written.partition("json")[2])
        else:
            assert written.endswith(answer.text) if answer.tool_calls else answer.text == written


@each_family
def test_the_first_call_ends_an_answer_that_may_have_only_one(caller_of, family):
    caller = caller_of(family)
    answer = caller.answer(caller.request(tools=TOOLS, parallel_tool_calls=False), FAMILIES[family].reply)
    assert (answer.text, calls_of(answer), answer.finish_reason) == ("", expected_calls(family)[:1], "tool_calls")


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "clock", "arguments": {',
        '{"name": "clock", "arguments": {"a": NaN}}',
        '{"name": "clock", "arguments": {"a": "\\ud800"}}',
        '{"name": "clock", "arguments": [1]}',
        '{"name": "clock", "args": {"a": 1}}',
        '{"name": 7, "arguments": {}}',
        '{"name": "clock", "arguments": {}} and more',
        '{"name": "clock", "arguments": {"a": ' + "[" * 2000,
        "",
    ],
    ids=lambda body: body[:50],
)
def test_a_malformed_call_is_text_and_hides_no_other(caller_of, body):
    caller, bad = caller_of("qwen3", "added"), f"So\n<tool_call>\n{body}\n</tool_call>"
    request = caller.request(tools=TOOLS)
    alone, followed = (caller.answer(request, text) for text in (bad, f"{bad}\n{FAMILIES['qwen3'].reply}\nDone"))
    assert (alone.text, alone.tool_calls, alone.finish_reason) == (bad, [], "stop")
    assert (followed.text, calls_of(followed)) == (f"{bad}\nDone", expected_calls("qwen3"))


@pytest.mark.parametrize(
    ("family", "reply", "arguments"),
    [
        ("qwen3", '<tool_call>{"arguments": {"a": "</tool_call>"}, "name": "f"}</tool_call>', '{"a": "</tool_call>"}'),
        ("qwen3", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1.10e999}"}', '{"a": 1.10e999}'),
        ("granite3", ' [{"name": "f", "arguments": {"a": 1}}]', '{"a": 1}'),
        ("granite3", '<tool_call>[{"name": "f"}]', "{}"),
        ("granite3", '<function_call> {"name": "f"}', "{}"),
        ("llama", '{"name": "f", "parameters": {"a": 1}}', '{"a": 1}'),
        ("mistral", "[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{}", "{}"),
        ("gpt-oss", " to=functions.f<|channel|>commentary json<|message|>{}<|call|>", "{}"),
        ("gpt-oss", "<|channel|>analysis to=functions.f<|constrain|>json<|message|>{}<|end|>", "{}"),
        (
            "lfm2",
            r"""<|tool_call_start|>[f(a='it\'s "\d"\n', b=True, c={'d': [None]})]<|tool_call_end|>""",
            r"""{"a": "it's \"\\d\"\n", "b": true, "c": {"d": [null]}}""",
        ),
    ],
)
def test_the_liberties_that_models_take(caller_of, family, reply, arguments):
    caller = caller_of(family, "added")
    answer = caller.answer(caller.request(tools=[tool("f")]), reply)
    assert (answer.text, [(call.name, call.arguments) for call in answer.tool_calls]) == ("", [("f", arguments)])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, ' "a"\n', ' "a"\n'),
        ({"$ref": "#/$defs/word"}, "null", "null"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "12 or so", "12 or so"),
        ({"type": "array"}, '["</parameter>"]', ["</parameter>"]),
        ({}, "1.5", 1.5),
    ],
)
def test_a_value_in_tags_has_the_type_of_its_schema(caller_of, schema, text, value):
    caller, parameters = caller_of("qwen3.5"), {"properties": {"a": schema}, "$defs": {"word": {"type": "string"}}}
    reply = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert calls_of(caller.answer(caller.request(tools=[tool("f", parameters)]), reply)) == [("f", {"a": value})]


def test_only_a_marker_s_own_token_after_the_reasoning_begins_a_call(caller_of):
    caller, reply = caller_of("qwen3", "added"), FAMILIES["qwen3"].reply
    request = caller.request(tools=TOOLS)
    spelled, mused = (
        caller.answer(request, text) for text in (caller.chat.encode_text(reply), f"<think>{reply}</think>")
    )
    assert (spelled.text, spelled.tool_calls, mused.reasoning, mused.tool_calls) == (reply, [], reply, [])
    answer = caller.answer(request, f"<think>a</think>\n\n{reply}")
    assert (answer.reasoning, answer.reasoning_tokens, answer.text, len(answer.tool_calls)) == ("a", 2, "", 2)


def test_a_call_may_follow_the_tags_around_an_answer(tmp_path):
    family = FAMILIES["qwen3"]
    caller = Caller(tmp_path, f"<response>{family.template}<think>", family.markers)
    answer = caller.answer(caller.request(tools=TOOLS), f"a</think><response>\nSo\n</response>\n{family.reply}")
    assert (answer.text, calls_of(answer)) == ("So", expected_calls("qwen3"))


def history(calls, results):
    made = [
        {"id": f"call_{name}", "type": "function", "function": {"name": name, "arguments": text}}
        for name, text in calls
    ]
    answers = [{"role": "tool", "tool_call_id": f"call_{name}", "content": text} for name, text in results]
    return [*HELLO, {"role": "assistant", "content": None, "refusal": None, "tool_calls": made}, *answers]


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in ("gpt-oss", "llama")])
def test_calls_go_back_as_the_model_would_write_them(caller_of, family):
    caller = caller_of(family)
    prompt = caller.prompt(history(CALLS, [("clock", "noon"), ("weather", "rain")]), tools=TOOLS)
    written, _, results = prompt.partition("<|user|>assistant\n")[2].partition("<|end|>")
    assert calls_of(caller.answer(caller.request(tools=TOOLS), written)) == expected_calls(family)
    assert 0 < results.index("rain") < results.index("noon")


def test_a_template_that_writes_one_call_gets_each_with_its_result(caller_of):
    messages = history([("a", "{}"), ("b", "")], [("b", "noon"), ("a", "rain")])
    messages[1] |= {"content": "So", "reasoning": "Hm"}
    assert caller_of("gpt-oss").prompt(messages).partition("Hello<|end|>")[2] == (
        "<|start|>assistant Hm\n\nSo to=functions.a<|message|>{}<|call|><|start|>tool<|message|>rain<|end|>"
        "<|start|>assistant  to=functions.b<|message|>{}<|call|><|start|>tool<|message|>noon<|end|><|start|>assistant"
    )


def test_instructions_reach_a_template_that_shows_only_the_first(tmp_path):
    template = "{% for m in messages if every or m.role != 'system' or m == messages[0] %}"
    template += "{{ m.role }}:{{ m.content }};{% endfor %}"
    messages = [
        {"role": "system", "content": "A"},
        *HELLO,
        {"role": "developer", "content": [{"type": "text", "text": "B"}]},
    ]
    assert Caller(tmp_path / "a", template).prompt(messages) == "system:A\n\nB;user:Hello;"
    assert Caller(tmp_path / "b", template.replace("every", "true")).prompt(messages) == "system:A;user:Hello;system:B;"


@pytest.mark.parametrize(
    ("template", "messages", "tools", "cause"),
    [
        ("{{ messages[-1].content }}", HELLO, TOOLS, "does not show tools"),
        ("{{ tools }}{{ messages[-1].content }}", HELLO, [{"name": "f", "strict": True}], "no form of tool calls"),
        ("<tool_call>{{ tools }}{{ messages }}", HELLO, [{"name": "f", "strict": True}], "no form of tool calls"),
        ("{{ messages[-1].content }}", history(CALLS, []), None, "does not show earlier tool_calls"),
        (
            "{{ messages[0].content }}",
            history(CALLS, [("clock", "noon")]),
            None,
            "does not show messages of the role tool",
        ),
    ],
)
def test_what_a_template_cannot_do_is_refused(tmp_path, template, messages, tools, cause):
    with pytest.raises(PromptError, match=cause):
        Caller(tmp_path, template).request(messages, tools=tools)


@each_family
@pytest.mark.parametrize("markers", ["special", "added"])
def test_no_text_of_a_client_s_becomes_a_control_token(caller_of, family, markers):
    caller = caller_of(family, markers)

    def controls(text):
        messages = history([(text, json.dumps({text: text, "a": [text]}))], [(text, text)])
        messages[1] |= {"content": text, "reasoning_content": text}
        tools = [tool(text, {"properties": {text: {"description": text}}}, description=text)]
        variables = {"documents": [{text: text}]}
        request = caller.request(
            [{"role": "developer", "content": text}, *messages], tools=tools, chat_template_kwargs=variables
        )
        return [token for token in request.prompt if token in caller.chat.vocabulary.added]

    for marker in {*FAMILIES[family].markers, "<|end|>", "</s>"} - {"<think>", "</think>"}:
        assert controls(marker) == controls("word"), marker


def test_a_key_does_not_finish_a_tag_that_the_template_begins(tmp_path):
    template = "<tool_call>{% for key in tools[0].function.parameters if tools %}<{{ key }}></{{ key }}>{% endfor %}"
    caller, tools = Caller(tmp_path, template), [tool("f", {"|end|": 1, "s": 1})]
    assert not caller.chat.vocabulary.special.intersection(caller.request(tools=tools, max_tokens=0).prompt)
    assert caller.prompt(tools=tools, max_tokens=0) == "<tool_call><|end|></|end|><s></s>"


def test_a_word_that_a_control_token_is_named_after_keeps_its_meaning(tmp_path):
    template = "<tool_call>{{ tools[0].function.parameters.required | list if tools }}{{ mode == 'think' }}"
    caller = Caller(tmp_path, template, ["<tools>", "<mode>", "<think>", "<function>"])
    prompt = caller.prompt(tools=[tool("f", {"required": ["tools"]})], chat_template_kwargs={"mode": "think"})
    assert prompt == "<tool_call>['tools']True"
