"""Whole models with none, some and all of their experts on the host."""

import numpy as np
import pytest

from nibble_models.export import export
from nibble_models.folder import Folder
from onnxruntime_ep_nibble.engine.loading import open_runner
from onnxruntime_ep_nibble.engine.single import SingleSequence
from onnxruntime_ep_nibble.nodes.reference import worst_row_error
from tests.engine.asking import TOKENS, assert_near, forced, load, mock_count
from tests.models import families, saved, tiny

pytestmark = pytest.mark.targets("cuda-ep", "mock-ep")

STREAM_TOKENS = 16
# As for the same models on a GPU against transformers.
TOLERANCE = 1e-2


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("offloaded")
    checkpoints = {
        "plain": tiny.write_checkpoint(root / "plain"),
        "mxfp4": families.write_checkpoint(root / "mxfp4", "gpt_oss"),
        "recurrent": saved.write_checkpoint(root / "recurrent", "qwen3_5_moe_tiny"),
    }
    for name, checkpoint in checkpoints.items():
        export(checkpoint, root / f"{name}-out")
    return {name: root / f"{name}-out" for name in checkpoints}


def logits_of(folder, share):
    """After a prompt that streams, a few tokens together, single ones, and another prompt."""
    options = {"host_experts": share, "stream_tokens": str(STREAM_TOKENS)}
    sequence, rows = SingleSequence(open_runner(Folder.open(folder), "cuda", None, options), 32, 1), []
    for count in (20, 3, 1, 1, 1, 1, 17, 1):
        sequence.read(TOKENS[sequence.length :][:count])
        rows.append(sequence.runner.logits.read(1)[0].astype(np.float32))
    return np.array(rows)


@pytest.mark.parametrize("kind", ["plain", "mxfp4", "recurrent"])
def test_logits_match_the_gpu_s_and_repeat(target, kind, folders):
    expected = logits_of(folders[kind], "0")
    for share in ("0.5", "1"):
        found = logits_of(folders[kind], share)
        error = worst_row_error(found, expected)
        assert error < TOLERANCE, f"a share of {share}: row error {error:.1e}"
        assert found.tobytes() == logits_of(folders[kind], share).tobytes(), f"a share of {share} does not repeat"


def test_a_batch_gets_the_gpu_s_answers(target, folders):
    prompts = [TOKENS[:40], TOKENS[1:2], TOKENS[2:9]]
    expected = load(folders["recurrent"], target).generate(prompts, **forced(5))
    model = load(folders["recurrent"], target, host_experts="0.75", stream_tokens=STREAM_TOKENS, batch_tokens=24)
    for answer, each in zip(model.generate(prompts, **forced(5)), expected, strict=True):
        assert_near(answer, each, target)


@pytest.mark.targets("mock-ep")
def test_a_decode_step_is_still_one_replay_and_one_read(target, folders):
    """The read sleeps until the draw is there, and then waits for its copy."""
    stream = load(folders["plain"], target, host_experts="0.5").stream([1, 2], max_tokens=30, ignore_eos=True)
    for _ in range(5):
        next(stream)
    waits, replays = mock_count("nibble_mock_slow_calls"), mock_count("nibble_mock_replays")
    for step in range(1, 4):
        next(stream)
        found = mock_count("nibble_mock_slow_calls") - waits, mock_count("nibble_mock_replays") - replays
        assert found == (2 * step, step), found
