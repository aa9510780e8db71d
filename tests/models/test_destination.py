"""An export replaces only the files that an earlier one wrote, and is whole or absent however it ends."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from nibble_models import export as exporter
from nibble_models.destination import new_export
from nibble_models.errors import ModelError
from nibble_models.export import export
from nibble_models.folder import GENAI_FILE, GRAPH_FILE, RECORD_FILE, WEIGHTS_FILE, Folder
from onnxruntime_ep_nibble.cli import main

from . import tiny
from .running import python

THEIRS = {"notes.txt": b"mine", "src/app.py": b"print()", ".git/HEAD": b"ref", "model.onnx.backup": b"1"}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture
def out(checkpoint, tmp_path):
    """An export of 8 bits, among a user's files."""
    export(checkpoint, tmp_path / "out", bits=8)
    return fill(tmp_path / "out", THEIRS)


def test_without_the_flag_only_an_empty_folder_is_filled(default_export, checkpoint, tmp_path, capsys):
    out = tmp_path / "out"
    out.mkdir(0o710)
    before = out.stat()
    assert main(["export", str(checkpoint), str(out)]) == 0
    assert (out.stat().st_ino, out.stat().st_mode) == (before.st_ino, before.st_mode)
    capsys.readouterr()
    assert main(["export", str(checkpoint), str(out), "--bits=8"]) == 1
    assert capsys.readouterr().err == f"error: {out} already exists: pass --overwrite to replace the export in it\n"
    assert contents(out) == contents(default_export)


def test_overwriting_keeps_the_folder_its_permissions_and_all_else_in_it(default_export, checkpoint, out):
    out.chmod(0o2750)
    (out / WEIGHTS_FILE).chmod(0o600)
    before = out.stat()
    export(checkpoint, out, overwrite=True)
    assert contents(out) == contents(default_export) | THEIRS
    assert (out.stat().st_ino, out.stat().st_mode) == (before.st_ino, before.st_mode)
    assert (out / WEIGHTS_FILE).stat().st_mode & 0o777 == 0o600
    assert sorted(os.listdir(out.parent)) == ["checkpoint", "out"] and not list(out.glob(".nibble*"))


@pytest.mark.parametrize(
    "marker",
    [
        {GENAI_FILE: b"{}"},
        {RECORD_FILE: b"{}"},
        {RECORD_FILE: b'{"format_version": 1}'},
        {RECORD_FILE: b'{"format_version": 2, "files": {}}'},
        {RECORD_FILE: b'{"format_version": 1, "files": {"notes.txt": null}}'},
        {RECORD_FILE: b'{"format_version": 1, "files": {"../project/model.onnx": null}}'},
    ],
)
def test_a_folder_without_a_valid_record_is_refused(checkpoint, tmp_path, marker):
    files = THEIRS | {GRAPH_FILE: b"theirs"} | marker
    with pytest.raises(ModelError, match=r"not an exported model|nibble_export.json|format version 2"):
        export(checkpoint, fill(tmp_path / "project", files), overwrite=True)
    assert contents(tmp_path / "project") == files


def test_the_checkpoint_is_never_a_destination(checkpoint):
    before = contents(checkpoint)
    for destination in (checkpoint, checkpoint.parent, checkpoint / "config.json"):
        with pytest.raises(ModelError, match="not an exported model"):
            export(checkpoint, destination, overwrite=True)
    assert contents(checkpoint) == before


def test_a_file_of_the_user_s_is_not_replaced_by_a_new_one_of_its_name(checkpoint, out):
    (checkpoint / "chat_template.jinja").write_text("new")
    before = contents(fill(out, {"chat_template.jinja": b"mine"}))
    with pytest.raises(ModelError, match=r"chat_template\.jinja was not written by Nibble"):
        export(checkpoint, out, overwrite=True)
    assert contents(out) == before


def test_an_edited_file_is_kept_and_one_that_is_left_over_goes(default_export, checkpoint, out, capsys):
    templates = {"chat_template.jinja": b"old", "additional_chat_templates/tool_use.jinja": b"old"}
    export(fill(shutil.copytree(checkpoint, out / "source"), templates), out, overwrite=True)
    shutil.rmtree(out / "source")
    fill(out, {GENAI_FILE: b"edited", f"{GENAI_FILE}.1.bak": b"earlier"})
    export(checkpoint, out, overwrite=True)
    backups = {f"{GENAI_FILE}.1.bak": b"earlier", f"{GENAI_FILE}.2.bak": b"edited"}
    assert contents(out) == contents(default_export) | THEIRS | backups
    assert f"{GENAI_FILE}.2.bak" in capsys.readouterr().err


def test_a_link_is_replaced_and_not_written_through(default_export, checkpoint, out, tmp_path):
    blob = (out / WEIGHTS_FILE).rename(tmp_path / "blob")
    (out / WEIGHTS_FILE).symlink_to(blob)
    before = blob.read_bytes()
    export(checkpoint, out, overwrite=True)
    assert blob.read_bytes() == before and contents(out) == contents(default_export) | THEIRS


def test_a_stored_folder_without_a_list_of_its_files_is_overwritten(default_export, checkpoint, tmp_path):
    out = fill(shutil.copytree(tiny.FORMAT_1, tmp_path / "out"), THEIRS | {"chat_template.jinja": b"mine"})
    kept = {"chat_template.jinja.1.bak": b"mine", f"{GENAI_FILE}.1.bak": (out / GENAI_FILE).read_bytes()}
    export(checkpoint, out, overwrite=True)
    assert contents(out) == contents(default_export) | THEIRS | kept


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("name", ["notes.txt", GRAPH_FILE])
def test_a_file_that_is_saved_during_the_export_stays(default_export, checkpoint, tmp_path, monkeypatch, exists, name):
    out, write = tmp_path / "out", exporter.write_decoder
    if exists:
        out.mkdir()
    monkeypatch.setattr(exporter, "write_decoder", lambda *all: (fill(out, {name: b"mine"}), write(*all)))
    status = main(["export", str(checkpoint), str(out), "--overwrite"])
    assert (status, contents(out)) == (
        (1, {name: b"mine"}) if name == GRAPH_FILE else (0, contents(default_export) | {name: b"mine"})
    )


def test_a_failed_export_leaves_the_earlier_one(out, tmp_path):
    before, weights = contents(out), tiny.tensors()
    weights["model.unknown"] = weights["model.norm.weight"].copy()
    with pytest.raises(ModelError, match="would drop"):
        export(tiny.write_checkpoint(tmp_path / "bad", weights), out, overwrite=True)
    assert contents(out) == before


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize("number", [0, 3, 6, 11])
def test_an_interrupt_at_any_rename_leaves_the_earlier_export(checkpoint, out, monkeypatch, number, after):
    before, calls = contents(fill(out, {GENAI_FILE: b"edited"})), []

    def rename(path, target):
        calls.append(path)
        if after or len(calls) != number + 1:
            os.rename(path, target)
        if len(calls) == number + 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(KeyboardInterrupt):
        export(checkpoint, out, overwrite=True)
    assert contents(out) == before


KILL_WHILE_RENAMING = """
import os, pathlib, sys
from onnxruntime_ep_nibble import cli
pathlib.Path.rename = lambda old, new: os._exit(9) if old.match("new/model.onnx.data") else os.rename(old, new)
cli.main(sys.argv[1:])
"""


def test_a_folder_that_was_killed_between_the_renames_is_refused_and_can_be_redone(default_export, checkpoint, out):
    assert python("-c", KILL_WHILE_RENAMING, "export", checkpoint, out, "--overwrite").returncode == 9
    with pytest.raises(ModelError, match="stopped halfway"):
        Folder.open(out)
    export(checkpoint, out, overwrite=True)
    assert contents(out) == contents(default_export) | THEIRS


def test_two_exports_do_not_share_a_destination(checkpoint, tmp_path):
    with new_export(tmp_path / "out") as first:
        (first / "file").touch()
        with pytest.raises(ModelError, match="another process is writing"):
            export(checkpoint, tmp_path / "out")
    assert os.listdir(tmp_path / "out") == ["file"]


def test_the_record_lists_every_other_file(default_export):
    assert {*json.loads((default_export / RECORD_FILE).read_text())["files"], RECORD_FILE} == contents(
        default_export
    ).keys()


SIGNAL_WHILE_EXPORTING = """
import signal, sys
from nibble_models import weights
from onnxruntime_ep_nibble import cli
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
weights.CheckpointWeights.require_all_used = lambda self: signal.raise_signal(int(sys.argv[1]))
sys.exit(cli.main(sys.argv[2:]))
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_export_leaves_no_folder_and_can_be_redone(default_export, checkpoint, tmp_path, number):
    out = tmp_path / "out"
    process = python("-c", SIGNAL_WHILE_EXPORTING, int(number), "export", checkpoint, out)
    assert not out.exists()
    if number == signal.SIGKILL:
        assert process.returncode == -number
        assert not list(tmp_path.rglob(RECORD_FILE))
    else:
        assert (process.returncode, process.stderr) == (130, "error: interrupted\n")
        assert os.listdir(tmp_path) == ["checkpoint"]
    export(checkpoint, out)
    assert contents(out) == contents(default_export)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint", "out"]
