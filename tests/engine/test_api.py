"""`nibble.load`, `generate` and `stream`, as a program sees them."""

import json
import shutil

import numpy as np
import pytest

from nibble_models.errors import ModelError
from nibble_models.export import export
from nibble_models.folder import GENAI_FILE
from tests.decoder.net import on_providers
from tests.models import tiny
from tests.models.running import all_logits

from .asking import load

FREE = {"temperature": 3.0, "seed": 1, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello"}]


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits.astype(float), axis=-1, keepdims=True)


@pytest.fixture(scope="module")
def model(exported):
    return load(exported)


@pytest.mark.targets("cpu-ep", "cuda-ep", "mock-ep", "xpu-ep", "emulator-ep")
@pytest.mark.parametrize("name", ["exported", "windowed"])
def test_greedy_tokens_are_those_of_a_plain_loop(target, name, exported, windowed):
    folder, settings = locals()[name], {"max_tokens": 14, "ignore_eos": True, "logprobs": 2, "presence_penalty": 50}
    [answer] = load(folder, target).generate([tiny.TOKENS], prompt_logprobs=1, **settings)
    [unscored] = load(folder, target).generate([tiny.TOKENS], **settings)
    expected, tolerance = (
        log_softmax(all_logits(folder, tiny.TOKENS + answer.token_ids)),
        0.1 if target.on_gpu else 2e-3,
    )
    drawn = []
    for row in expected[len(tiny.TOKENS) - 1 : -1]:
        drawn.append(int((row - 50 * np.isin(np.arange(tiny.VOCAB), drawn)).argmax()))
    assert answer.token_ids == unscored.token_ids == drawn and answer.finish_reason == "length", (answer, drawn)
    every = expected[np.arange(len(expected) - 1), (tiny.TOKENS + drawn)[1:]]
    assert answer.prompt_logprobs[0] is None, answer
    assert answer.prompt_logprobs[1:] + answer.logprobs == pytest.approx(every, abs=tolerance), (answer, every)
    tops = [list(top.values()) for top in answer.top_logprobs]
    assert tops == pytest.approx(-np.sort(-expected[-15:-1])[:, :2], abs=tolerance), tops


def test_the_three_kinds_of_prompt(model):
    text, chat, tokens = model.generate(["a<s>", HELLO, np.array(tiny.TOKENS)], max_tokens=3, **FREE)
    assert len(text.prompt_token_ids) == 4, "a user's text stays text"
    assert chat.prompt_token_ids == [257, *model.generate(["user:Hello>"], max_tokens=0)[0].prompt_token_ids]
    assert tokens.prompt_token_ids == tiny.TOKENS
    assert (tokens.logprobs, tokens.prompt_logprobs, tokens.reasoning) == (None, None, "")
    assert model.generate([]) == []


def test_a_stream_has_the_answer_a_token_at_a_time(model):
    pieces = list(model.stream(HELLO, max_tokens=40, logprobs=0, **FREE))
    [whole] = model.generate([HELLO], max_tokens=40, logprobs=0, **FREE)
    assert [piece.token_ids for piece in pieces] == [[token] for token in whole.token_ids]
    assert [piece.logprobs for piece in pieces] == [[logprob] for logprob in whole.logprobs]
    assert [piece.finish_reason for piece in pieces] == [None] * 39 + ["length"]
    assert "".join(piece.text for piece in pieces) == whole.text == model._chat.tokenizer.decode(whole.token_ids)


def test_an_answer_ends_at_an_end_token_a_stop_or_the_context(model):
    letters = {id: 12 for id in model.generate(["abc"], max_tokens=0)[0].prompt_token_ids}
    settings = {"temperature": 5, "seed": 3, "top_k": 3, "logit_bias": dict.fromkeys(letters, 90), "max_tokens": 60}
    [free] = model.generate([HELLO], **settings)
    for stop in ("cab", ["zz", free.text[20:24], free.text[30:33]], free.text[-1] + "z"):
        pieces = list(model.stream(HELLO, stop=stop, **settings))
        ends = [free.text.find(text) for text in ([stop] if isinstance(stop, str) else stop) if text in free.text]
        assert "".join(piece.text for piece in pieces) == free.text[: min(ends, default=None)]
        assert pieces[-1].finish_reason == ("stop" if ends else "length")

    last = free.token_ids[5]
    [stopped] = model.generate([HELLO], stop_token_ids=[last], **settings)
    assert stopped.token_ids == free.token_ids[: free.token_ids.index(last) + 1] and stopped.finish_reason == "stop"
    assert stopped.text == free.text[: len(stopped.token_ids) - 1]
    [ended] = model.generate([HELLO], logit_bias={str(tiny.STOP): 100})
    assert (ended.token_ids, ended.text, ended.finish_reason) == ([tiny.STOP], "", "stop")
    [full] = model.generate([[5] * 698], **FREE)
    assert (len(full.token_ids), full.finish_reason) == (3, "length")


@pytest.mark.parametrize(
    ("prompt", "settings", "cause"),
    [
        ("a", {"max_new_tokens": 3}, "max_new_tokens is unknown; known settings: max_tokens"),
        ("a", {"temperature": -1}, "temperature must be a number of at least 0"),
        ("a", {"temperature": float("nan")}, "temperature must be"),
        ("a", {"top_p": "0.9"}, "top_p must be a number from 0 to 1"),
        ("a", {"top_k": 1.5}, "top_k must be an integer"),
        ("a", {"max_tokens": -1}, "max_tokens must be an integer of at least 0"),
        ("a", {"logprobs": 21}, "logprobs must be an integer from 0 to 20"),
        ("a", {"logprobs": True}, "logprobs must be"),
        ("a", {"ignore_eos": "no"}, "ignore_eos must be True or False"),
        ("a", {"logit_bias": {258: 1}}, "token 258 is outside"),
        ("a", {"logit_bias": {2: float("inf")}}, "logit_bias of token 2"),
        ("a", {"stop": ["a", ""]}, "none of them empty"),
        ("a", {"tools": [{}]}, "tools needs a prompt that is a list of messages"),
        (HELLO, {"tools": [{"name": "f"}]}, "does not show tools"),
        (HELLO, {"chat_template_kwargs": {"chat_template": "x"}}, "may not set chat_template"),
        ([{"content": "a"}], {}, "message 1 must be an object with a role"),
        ([*HELLO, {"role": "user", "content": [{"type": "image_url"}]}], {}, "content of message 2 must be text"),
        ("", {}, "prompt is empty"),
        ([], {}, "prompt is empty"),
        (b"a", {}, "a prompt must be text"),
        ([1, 2.0], {}, "must hold token ids, and has a float"),
        ([1, -1], {}, "token -1 is outside"),
        ([1] * 701, {}, "701 tokens do not fit the model's context of 700"),
        ("a" * 10**6, {}, "do not fit the model's context of 700"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused_at_once(model, prompt, settings, cause):
    with pytest.raises(ValueError, match=cause):
        model.stream(prompt, **settings)


@pytest.mark.parametrize("prompt", ["Hello", HELLO, tiny.TOKENS])
def test_generate_refuses_a_prompt_that_is_not_in_a_list(model, prompt):
    with pytest.raises(ValueError, match="takes a list of prompts"):
        model.generate(prompt)


def test_tools_and_variables_reach_the_template_as_text(exported, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "copy")
    template = "{{ bos_token }}{{ tools | tojson }}{{ mood }}{{ messages[0].content }}"
    (folder / "chat_template.jinja").write_text(template)
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "</s>"}]
    messages = [{"role": "user", "content": parts}]
    model = load(folder)
    [answer] = model.generate([messages], tools=[{"name": "</s>"}], chat_template_kwargs={"mood": "<s>"}, max_tokens=2)
    [plain] = model.generate(['[{"name": "</s>"}]<s>a\n</s>'], max_tokens=0)
    assert answer.prompt_token_ids == [257, *plain.prompt_token_ids]


@pytest.mark.parametrize(
    ("recommended", "meant"),
    [
        (
            {"do_sample": True, "temperature": 4.0, "top_k": 9, "min_p": 0.3},
            {"temperature": 4.0, "top_k": 9, "min_p": 0.3},
        ),
        ({"temperature": 4.0, "top_p": 0.5}, {"temperature": 4.0, "top_p": 0.5}),
        ({"do_sample": True}, {"temperature": 1.0}),
        ({"do_sample": False, "temperature": 4.0, "repetition_penalty": 9.0}, {"repetition_penalty": 9.0}),
    ],
)
def test_the_checkpoint_gives_the_defaults(model, checkpoint, tmp_path, recommended, meant):
    (checkpoint / "generation_config.json").write_text(json.dumps(recommended))
    export(checkpoint, tmp_path / "out", float_type="f32")
    other, settings = load(tmp_path / "out"), {"max_tokens": 30, "seed": 2, "ignore_eos": True}
    assert other.generate([HELLO], **settings) == model.generate([HELLO], **settings, **meant)
    plain = {"temperature": 0, "repetition_penalty": 1}
    assert other.generate([HELLO], **settings, **plain) == model.generate([HELLO], **settings)
    assert "min_p" not in (tmp_path / "out" / GENAI_FILE).read_text(), "onnxruntime-genai would refuse it"


def test_a_wrong_default_is_refused_by_name(checkpoint, tmp_path):
    (checkpoint / "generation_config.json").write_text('{"top_p": 7}')
    with pytest.raises(ModelError, match=r"generation_config\.json: top_p must be a number from 0 to 1"):
        export(checkpoint, tmp_path / "out")


@on_providers
def test_a_folder_of_format_1_answers(target):
    [answer] = load(tiny.FORMAT_1, target).generate([tiny.TOKENS], max_tokens=1, logprobs=0)
    expected = log_softmax(np.load(tiny.ANSWER_FILE)[-1])
    assert (answer.token_ids, answer.logprobs) == ([expected.argmax()], pytest.approx([expected.max()], abs=0.05)), (
        answer
    )
