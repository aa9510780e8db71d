"""State that cannot go back: what the next request may use of it, and that it finds no trace of anything else."""

import contextlib
import shutil
from random import Random
from unittest import mock

import numpy as np
import pytest

import onnxruntime_ep_nibble as nibble
from onnxruntime_ep_nibble.cli import main
from onnxruntime_ep_nibble.engine import memory
from tests.decoder.net import on_providers

from .test_api import load
from .test_lifetime import EXACT, TOKENS, assert_near, mock_count, small_steps

# As Qwen3.5's, it opens the reasoning in the prompt, and leaves it out of earlier turns.
REWRITING = "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}<s>a:<think>"
each_family = pytest.mark.parametrize("family", ["qwen3_5_moe", "lfm2_moe", "gemma4"])


def fresh(folder, target, prompt, **settings):
    return load(folder, target).generate([prompt], **EXACT | settings)[0]


@on_providers
@pytest.mark.parametrize("ending", ["token", "text", "length", "closed"])
def test_the_next_prompt_goes_on_from_the_answer_or_else_from_the_last_prompt(target, ending, genai_exports):
    folder, prompt = genai_exports / "qwen3_5_moe-cpu", TOKENS[:10]
    long = EXACT | {"logit_bias": dict.fromkeys(range(64, 90), 40)}  # Letters.
    with small_steps() as sizes:
        model, other = load(folder, target), load(folder, target)
        [answer] = model.generate([prompt], **long)
        for kept, unread in ((6, (3, 4)), (4, (7,)), (0, (3,))):
            if ending == "closed":
                with contextlib.closing(model.stream(prompt, **long | {"max_tokens": 50})) as stream:
                    assert [next(stream).token_ids[0] for _ in range(6)] == answer.token_ids
            else:
                stops = {"token": {"stop_token_ids": answer.token_ids[-1:]}, "text": {"stop": answer.text[-2:]}}
                [again] = model.generate(
                    [prompt], **long | stops.get(ending, {}) | {"max_tokens": 6 + (ending in stops)}
                )
                assert again.token_ids == answer.token_ids, again
            turn = [*prompt, *answer.token_ids[:kept], 3, 4, 5]
            sizes.clear()
            [found] = model.generate([turn], **EXACT)
            assert sum(sizes) in unread, (kept, sizes)
            assert_near(found, other.generate([turn], **EXACT | {"seed": 1})[0])


@on_providers
@each_family
def test_a_template_that_rewrites_the_last_turn_does_not_have_the_history_read_again(
    target, family, genai_exports, tmp_path
):
    folder = shutil.copytree(genai_exports / f"{family}-cpu", tmp_path / "copy")
    (folder / "chat_template.jinja").write_text(REWRITING)
    with small_steps() as sizes:
        model, messages, earlier = load(folder, target), [], 0
        for question in ("Who is it?", "Why?", "How?"):
            messages.append({"role": "user", "content": question})
            sizes.clear()
            [answer] = model.generate([messages], **EXACT)
            assert sum(sizes) == len(answer.prompt_token_ids) - earlier, sizes
            assert answer.reasoning and not answer.text, answer
            earlier = len(answer.prompt_token_ids) - len("<think>")
            assert_near(answer, fresh(folder, target, answer.prompt_token_ids, seed=1))
            messages.append({"role": "assistant", "content": "So", "reasoning": answer.reasoning})
        sizes.clear()
        assert model.generate([messages[:-1]], **EXACT) == [answer] and sizes == [len("<think>")], sizes


@each_family
def test_a_changed_message_and_the_end_of_tool_calls_go_on_from_an_earlier_turn(family, genai_exports, tmp_path):
    """The template shows reasoning only after the user's last message."""
    folder = shutil.copytree(genai_exports / f"{family}-cpu", tmp_path / "copy")
    shown = "{{ m.reasoning if 'user' not in messages[loop.index :] | map(attribute='role') }}{{ m.content }}"
    (folder / "chat_template.jinja").write_text(REWRITING.replace("{{ m.content }}", shown))
    first, reply = [{"role": "user", "content": "Who is it?"}], {"role": "assistant", "content": "f", "reasoning": "hm"}
    calls = [reply, {"role": "tool", "content": "7"}]
    prompts = [first, first + calls, first + calls * 2, first + calls * 3]
    prompts += [[*prompts[-1], reply, {"role": "user", "content": text}] for text in ("Why?", "How?")]
    with small_steps() as sizes:
        model, settled = load(folder), []
        for prompt, earlier in zip(prompts, (None, 0, 1, 2, 0, 0), strict=True):
            sizes.clear()
            [answer] = model.generate([prompt], **EXACT)
            assert sum(sizes) == len(answer.prompt_token_ids) - (0 if earlier is None else settled[earlier]), sizes
            settled.append(len(answer.prompt_token_ids) - len("<think>"))
            assert_near(answer, fresh(folder, None, answer.prompt_token_ids, seed=1))


@on_providers
@each_family
def test_a_seed_repeats_to_the_bit_and_keeps_its_whole_chunks(target, family, genai_exports):
    settings = EXACT | {"seed": 3, "temperature": 1}
    with small_steps() as sizes:
        model = load(genai_exports / f"{family}-cpu", target)
        [first] = model.generate([TOKENS[:27]], **settings)
        for other, unread in ((TOKENS[:18], 11), ([1, *TOKENS[1:27]], 27), (TOKENS[:27], 3)):
            model.generate([other], **settings)
            sizes.clear()
            assert model.generate([TOKENS[:27]], **settings) == [first], other
            assert sum(sizes) == unread, (other, sizes)


@each_family
def test_no_order_of_requests_changes_an_answer(family, genai_exports):
    """Each prompt keeps some of the last sequence. Some requests are cancelled while their prompt is read."""
    folder, random, sequence = genai_exports / f"{family}-cpu", Random(0), []
    with small_steps():
        model, other = load(folder), load(folder)
        for _ in range(60):
            kept = len(sequence) - random.choice([0, 0, 1, 3, 6, 7, 12, len(sequence)]) if len(sequence) < 60 else 0
            prompt = sequence[: max(kept, 0)] + random.choices(range(256), k=random.randint(1, 12))
            settings = EXACT | {"max_tokens": random.choice([1, 6]), "seed": random.choice([None, None, 1])}
            if random.random() < 0.2:
                with contextlib.closing(model._engine.run(model._request(prompt + TOKENS[:20], settings))) as steps:
                    next(steps), next(steps)
            [answer] = model.generate([prompt], **settings)
            assert_near(answer, other.generate([prompt], **settings | {"prompt_logprobs": 0})[0])
            sequence = prompt + answer.token_ids


def test_state_that_onnx_runtime_s_kernels_read_is_never_updated_in_place(genai_exports):
    folder = genai_exports / "qwen3_5_moe-cpu"
    model = nibble.load(folder, "cpu", operators="quantized", accuracy_level=0)
    assert_near(model.generate([TOKENS], **EXACT)[0], fresh(folder, None, TOKENS))
    assert model._engine._idle.slot.buffered == model._engine._idle.slot.caches


@pytest.mark.targets("mock-ep")
@each_family
def test_a_decode_step_is_replayed_and_queued_ahead(target, family, genai_exports):
    stream = load(genai_exports / f"{family}-cuda", target).stream(TOKENS[:9], max_tokens=20, ignore_eos=True)
    for _ in range(6):
        next(stream)
    waits, replays = mock_count("nibble_mock_slow_calls"), mock_count("nibble_mock_replays")
    for step in range(1, 6):
        next(stream)
        assert mock_count("nibble_mock_pending") > 8, "the next step must be queued"
        found = mock_count("nibble_mock_slow_calls") - waits, mock_count("nibble_mock_replays") - replays
        assert found == (step, step), found


@on_providers
@pytest.mark.parametrize("size", [3, 16, 17, 100])
def test_clearing_reaches_every_byte(target, size, exported):
    model = load(exported, target)
    model.generate([[1]], max_tokens=0)
    buffer = memory.Buffer.holding(model._engine._idle.slot.cursor.place, np.ones(size, "u1"))
    with mock.patch.object(memory, "_FIRST_ZEROS", 16):
        buffer.clear()
    assert not buffer.read().any(), buffer.read()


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
