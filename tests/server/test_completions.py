"""/v1/completions and /v1/models."""

import openai
import pytest

from tests.models import tiny

from .running import NAME, say

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of this route.


@pytest.fixture
def complete(server):
    # The client's types lack the nulls that OpenAI too sends: a chunk's finish_reason, and the first token's score.
    client = openai.OpenAI(base_url=server.client.base_url, api_key="none", max_retries=0)
    with client:
        yield lambda prompt, **fields: client.completions.create(model=NAME, prompt=prompt, **fields)


@pytest.mark.parametrize("prompts", [["Once"], [tiny.TOKENS], ["One", "Two"], [[1, 2], [3]]])
def test_every_form_of_prompt(complete, model, prompts):
    expected = model.generate(prompts, max_tokens=16)
    prompt = prompts if len(prompts) > 1 else prompts[0]
    whole, texts = complete(prompt, n=2), [""] * 2 * len(prompts)
    for chunk in complete(prompt, n=2, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert [choice.text for choice in whole.choices] == texts == [each.text for each in expected for _ in range(2)]
    assert whole.usage.prompt_tokens == sum(len(each.prompt_token_ids) for each in expected)


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt(complete, model, max_tokens, stream):
    prompt = "Scored, to the last token: é. " * 4
    [expected] = model.generate([prompt], max_tokens=max_tokens, logprobs=2, prompt_logprobs=2)
    answer = complete(prompt, echo=True, logprobs=2, max_tokens=max_tokens, stream=stream)
    [choice] = next(iter(list(answer))).choices if stream else answer.choices
    scores = choice.logprobs
    assert choice.text == prompt + expected.text and choice.finish_reason == "length"
    assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
    assert scores.token_logprobs[1:] == pytest.approx(expected.prompt_logprobs[1:] + expected.logprobs, abs=1e-4)
    assert scores.tokens[26:30] == [" ", "bytes:\\xc3", "bytes:\\xa9", "."] and scores.text_offset[26:30] == [
        26,
        27,
        27,
        28,
    ]
    tops = expected.prompt_top_logprobs[1:] + expected.top_logprobs
    for token, logprob, top, best in zip(
        scores.tokens[1:], scores.token_logprobs[1:], scores.top_logprobs[1:], tops, strict=True
    ):
        assert top[token] == logprob and max(top.values()) == pytest.approx(max(best.values()), abs=1e-4)


def test_echo_of_token_ids(complete):
    assert complete([39, 72], echo=True, max_tokens=0).choices[0].text == "Hi"


def test_a_completion_is_the_raw_text(scripted):
    text = "<think>Hm.</think> <tool_call>{}</tool_call>"
    assert scripted.client.completions.create(model=NAME, prompt=say(text), max_tokens=99).choices[0].text == text


def test_models_and_health(server):
    [listed] = server.client.models.list()
    assert listed.id == NAME and listed.max_model_len == 32768 and server.client.models.retrieve(NAME) == listed
    assert server.ask("/health").status == 200
    with pytest.raises(openai.NotFoundError, match="another/model"):
        server.client.models.retrieve("another/model")
