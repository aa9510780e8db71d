"""What a request may use of earlier ones, and that it finds no trace of anything else."""

import contextlib
import shutil
from random import Random

import pytest

from onnxruntime_ep_nibble.cli import main
from tests.decoder.net import on_providers

from .asking import EXACT, TOKENS, alone, assert_near, each_kind, forced, load

# As Qwen3.5's, it opens the reasoning in the prompt, and leaves it out of earlier turns.
REWRITING = "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}<s>a:<think>"
each_family = pytest.mark.parametrize("family", ["qwen3_5_moe", "lfm2_moe", "gemma4"])


@on_providers
@each_kind
def test_a_shared_start_is_reused(target, kind, kinds):
    model, prompts = load(kinds[kind], target), [[*TOKENS[:70], index, 9] for index in range(3)]
    answers = [model.generate([prompt], **forced(3))[0] for prompt in prompts]
    assert [answer.cached_tokens for answer in answers] == [0, 0 if kind == "recurrent" else 70, 70]
    for answer, expected in zip(answers, alone(kinds[kind], target, prompts, **forced(3)), strict=True):
        assert_near(answer, expected, target)


@on_providers
@each_kind
def test_a_request_repeats_to_the_bit_whatever_came_between(target, kind, kinds):
    model, settings = load(kinds[kind], target, batch_tokens=16), EXACT | {"max_tokens": 3, "temperature": 1, "seed": 3}
    [first] = model.generate([TOKENS[:20]], **settings)
    for other in (TOKENS[:30], [*TOKENS[:17], 1]):
        model.generate([other], **settings)
        [again] = model.generate([TOKENS[:20]], **settings)
        assert again == first and again.cached_tokens == 19, other


@on_providers
@pytest.mark.parametrize("kind", ["window", "recurrent"])
@pytest.mark.parametrize("ending", ["token", "length", "closed"])
def test_the_next_prompt_goes_on_from_the_answer_and_finds_no_trace_of_a_step_queued_ahead(target, kind, ending, kinds):
    model, prompt = load(kinds[kind], target), TOKENS[:17]
    if ending == "closed":
        with contextlib.closing(model.stream(prompt, **forced(9))) as stream:
            assert [next(stream).token_ids for _ in range(4)] == [[1], [2], [3], [4]]
    else:
        model.generate([prompt], **(forced(4) if ending == "length" else forced(9) | {"stop_token_ids": [4]}))
    turns = [[*prompt, 1, 2, 3, 4, 9], [*prompt, 9, 9], [*prompt, 1, 2, 9]]
    answers = [model.generate([turn], **forced(2))[0] for turn in turns]
    cached = [answer.cached_tokens for answer in answers]
    assert cached[0] in (20, 21) and cached[1:] == [17, 17 if kind == "recurrent" else 19], cached
    for answer, expected in zip(answers, alone(kinds[kind], target, turns, **forced(2)), strict=True):
        assert_near(answer, expected, target)


@each_family
def test_a_changed_message_and_the_end_of_tool_calls_go_on_from_an_earlier_turn(family, genai_exports, tmp_path):
    """The template shows reasoning only after the user's last message."""
    folder = shutil.copytree(genai_exports / f"{family}-cpu", tmp_path / "copy")
    shown = "{{ m.reasoning if 'user' not in messages[loop.index :] | map(attribute='role') }}{{ m.content }}"
    (folder / "chat_template.jinja").write_text(REWRITING.replace("{{ m.content }}", shown))
    first = [{"role": "user", "content": "Who is it, then?"}]
    reply = {"role": "assistant", "content": "f", "reasoning": "hm"}
    calls = [reply, {"role": "tool", "content": "7"}]
    prompts = [first, first + calls, first + calls * 2, first + calls * 3]
    prompts += [[*prompts[-1], reply, {"role": "user", "content": text}] for text in ("Why?", "How?")]
    model, settled = load(folder), []
    for prompt, expected, earlier in zip(prompts, alone(folder, None, prompts), (None, 0, 1, 2, 0, 0), strict=True):
        [answer] = model.generate([prompt], **EXACT)
        assert answer.cached_tokens >= (0 if earlier is None else settled[earlier]), (answer, settled)
        settled.append(len(answer.prompt_token_ids) - len("<think>"))
        assert_near(answer, expected)


@each_family
@pytest.mark.parametrize("options", [{}, {"operators": "quantized"}], ids=["packed", "one-by-one"])
def test_no_order_of_requests_changes_an_answer(family, options, genai_exports):
    """Each prompt keeps some of the last sequence."""
    folder, random, sequence = genai_exports / f"{family}-cpu", Random(0), []
    model, other = load(folder, batch_tokens=8, cache_tokens=128, **options), load(folder, prefix_cache=False)
    for _ in range(30):
        kept = len(sequence) - random.choice([0, 0, 1, 3, 6, 7, 12, 30]) if len(sequence) < 64 else 0
        prompts = [sequence[: max(kept, 0)] + random.choices(range(256), k=random.randint(1, 24)) for _ in range(2)]
        settings = forced(random.choice([1, 6]))
        for answer, prompt in zip(model.generate(prompts, **settings), prompts, strict=True):
            assert_near(answer, other.generate([prompt], **settings)[0])
            sequence = prompt + answer.token_ids
    assert model._engine.counts().cached_tokens > 300


def test_the_command_shows_reasoning_apart_and_can_turn_it_off(genai_exports, tmp_path, capfd):
    folder = shutil.copytree(genai_exports / "qwen3_5_moe-cpu", tmp_path / "copy")
    command = ["run", str(folder), "--prompt=Hi", "--device=cpu", "--max-new-tokens=9"]
    assert main([*command, "--no-thinking"]) == 1 and "no switch for reasoning" in capfd.readouterr().err
    (folder / "chat_template.jinja").write_text(REWRITING + "{{ '</think>' if enable_thinking is false }}")
    assert main(command) == 0
    reasoned = capfd.readouterr()
    assert main([*command, "--no-thinking"]) == 0
    answered = capfd.readouterr()
    assert "Reasoning:" in reasoned.err and not reasoned.out.strip()
    assert "Reasoning:" not in answered.err and answered.out.strip()
