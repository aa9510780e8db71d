"""Folders as users keep them: from an earlier release, damaged, mixed up, edited, or in Hugging Face's cache."""

import json
import shutil

import numpy as np
import onnx
import pytest

import onnxruntime_ep_nibble as nibble
from nibble_models import checksum
from nibble_models.export import export
from nibble_models.folder import GENAI_FILE, GRAPH_FILE, LAST_LOGITS_GRAPH_FILE, WEIGHTS_FILE
from onnxruntime_ep_nibble.cli import main
from onnxruntime_ep_nibble.nodes.reference import worst_row_error
from tests.models import tiny
from tests.models.running import all_logits

from . import command

COMMANDS = (["run", "--prompt=Hi", "--max-new-tokens=9"], ["perplexity"], ["inspect", "--tokens=1", "--verify"])


@pytest.fixture
def results(capfd):
    """Of each command that takes a model."""

    def run_all(folder):
        return [(main([*words, str(folder), "--device=cpu"]), *capfd.readouterr()) for words in COMMANDS]

    return run_all


def assert_all_refused(found, cause):
    for status, _, errors in found:
        assert status == 1 and cause in errors.splitlines()[-1], errors


def test_a_stored_folder_of_format_1_opens_whole(exported, results):
    logits = all_logits(tiny.FORMAT_1, tiny.TOKENS, lambda model: nibble.session(model, "cpu"))
    assert worst_row_error(logits, np.load(tiny.ANSWER_FILE)) < tiny.TOLERANCE
    stored = results(tiny.FORMAT_1)
    assert [status for status, *_ in stored] == [0, 0, 0]
    assert stored[0][1] == results(exported)[0][1]


@pytest.mark.parametrize("place", [0, 200_000, -1])
def test_one_wrong_bit_in_the_weights_is_refused(exported, tmp_path, results, place):
    folder = shutil.copytree(exported, tmp_path / "copy")
    data = bytearray((folder / WEIGHTS_FILE).read_bytes())
    data[place] ^= 1
    (folder / WEIGHTS_FILE).write_bytes(data)
    assert_all_refused(results(folder), f"{WEIGHTS_FILE} is damaged")


def test_the_weights_of_a_fine_tune_are_refused_though_they_have_the_same_size(exported, tmp_path, results):
    weights = tiny.tensors()
    weights["model.norm.weight"] *= 2
    export(tiny.write_checkpoint(tmp_path / "tuned", weights), tmp_path / "out", float_type="f32")
    for name in (GRAPH_FILE, LAST_LOGITS_GRAPH_FILE):  # As a copy leaves it that has not reached the graphs yet.
        shutil.copy(exported / name, tmp_path / "out")
    assert_all_refused(results(tmp_path / "out"), "from another export")


def test_a_stored_folder_refuses_weights_of_another_size(exported, tmp_path, results):
    folder = shutil.copytree(tiny.FORMAT_1, tmp_path / "copy")
    shutil.copy(exported / WEIGHTS_FILE, folder)
    assert_all_refused(results(folder), "from another export")


def test_the_checksum_covers_every_piece(tmp_path, monkeypatch):
    monkeypatch.setattr(checksum, "_PIECE_BYTES", 8)
    monkeypatch.setattr(checksum, "_READ_BYTES", 4)
    found = set()
    for place in range(21):
        (tmp_path / "file").write_bytes(bytes(index == place for index in range(20)))
        found.add(checksum.checksum(tmp_path / "file"))
    assert len(found) == 21


def test_a_graph_that_another_tool_saved_with_new_weights_opens(exported, tmp_path):
    onnx.save(
        onnx.load(exported / GRAPH_FILE), tmp_path / GRAPH_FILE, save_as_external_data=True, location=WEIGHTS_FILE
    )
    assert main(["inspect", str(tmp_path / GRAPH_FILE), "--device=cpu", "--tokens=1"]) == 0


@pytest.mark.parametrize(
    ("key", "value"),
    [("num_hidden_layers", 2**40), ("head_size", 2**28), ("head_size", 64), ("num_key_value_heads", 2**20)],
)
def test_a_size_that_is_not_the_graph_s_is_named(exported, tmp_path, capfd, key, value):
    folder = shutil.copytree(exported, tmp_path / "copy")
    config = json.loads((folder / GENAI_FILE).read_text())
    config["model"]["decoder"][key] = value
    (folder / GENAI_FILE).write_text(json.dumps(config))
    assert main(["run", str(folder), "--prompt=Hi", "--device=cpu"]) == 1
    assert key in capfd.readouterr().err.splitlines()[-1]


def cached(folder, root, shared):
    """With `shared`, blobs are links too, into a store that spreads them over folders."""
    snapshot, blobs = root / "repository/snapshots/0", root / "repository/blobs"
    for index, file in enumerate(sorted(folder.iterdir())):
        real = root / f"blobs/{index}/blob" if shared else blobs / str(index)
        for parent in (snapshot, blobs, real.parent):
            parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, real)
        if shared:
            (blobs / str(index)).symlink_to(f"../../blobs/{index}/blob")
        (snapshot / file.name).symlink_to(f"../../blobs/{index}")
    return snapshot


@pytest.mark.parametrize("shared", [False, True])
def test_links_in_the_hub_s_cache_work_in_every_command(exported, checkpoint, tmp_path, results, shared):
    folder = cached(exported, tmp_path / "cache", shared)
    for (status, found, _), (_, expected, _) in zip(results(folder), results(exported), strict=True):
        assert (status, found.replace(str(folder), str(exported))) == (0, expected)
    assert main(["inspect", str(folder / GRAPH_FILE), "--device=cpu", "--tokens=1", "--verify"]) == 0
    command.output(command.nibble("bench-model", folder, "--prompt-tokens=2", "--new-tokens=1", "--turns=1"))
    export(cached(checkpoint, tmp_path / "other", shared), tmp_path / "out", float_type="f32")
    assert (tmp_path / "out" / WEIGHTS_FILE).read_bytes() == (exported / WEIGHTS_FILE).read_bytes()


def test_the_kernel_library_is_found_among_the_cache_s_links(mock_plugin, tmp_path):
    plugin = cached(mock_plugin.parent, tmp_path, shared=False) / mock_plugin.name
    assert "Nibble mock GPU" in command.output(command.nibble("devices", NIBBLE_LIBRARY=plugin))
