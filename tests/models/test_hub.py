"""A Hugging Face name gives the export that the same files give on disk, and each is exported once."""

import json
import os
import shutil

import pytest
from huggingface_hub.utils import filter_repo_objects

import onnxruntime_ep_nibble as nibble
from nibble_models import hub
from nibble_models.errors import ModelError
from nibble_models.export import export
from nibble_models.folder import RECORD_FILE, WEIGHTS_FILE, Folder
from nibble_models.hub_names import HubName
from nibble_models.recipes import Choice
from onnxruntime_ep_nibble.cli import main

from . import families, ggufs, tiny
from .test_destination import contents, fill
from .test_export import shard
from .test_imports import GPTQ, checkpoint_tensors


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Serves a folder as owner/tiny, `at` a revision. Returns the folder that the files are downloaded to."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def serve(folder, at=None):
        def files_of(name, revision=None):
            if name != "owner/tiny" or folder is None or revision != at:
                raise ConnectionError("no route")
            return contents(folder)

        def download(name, allow_patterns, revision=None):
            files = files_of(name, revision)
            wanted = filter_repo_objects(files, allow_patterns=allow_patterns)
            return fill(tmp_path / "snapshot", {name: files[name] for name in wanted})

        monkeypatch.setattr("huggingface_hub.snapshot_download", download)
        monkeypatch.setattr("huggingface_hub.list_repo_files", files_of)
        return tmp_path / "snapshot"

    return serve


def test_a_named_model_is_downloaded_and_exported_once(checkpoint, tmp_path, publish):
    publish(checkpoint)
    folder = hub.find_export("owner/tiny")
    assert folder == tmp_path / "cache/nibble/models/owner--tiny/int4-v1"
    assert Folder.open(folder).layers == tiny.LAYERS
    publish(None)
    assert hub.find_export("owner/tiny") == folder


def test_a_named_model_keeps_its_mxfp4(tmp_path, publish):
    publish(families.write_checkpoint(tmp_path / "checkpoint", "gpt_oss"))
    assert b"quant_type" in Folder.open(hub.find_export("owner/tiny")).graph.read_bytes()


def test_a_mistyped_folder_is_not_said_to_be_downloading(publish, capsys):
    publish(None)
    with pytest.raises(ModelError, match=r"models/granit is not a folder, and downloading .* failed: no route"):
        hub.find_export("models/granit")
    with pytest.raises(ModelError, match="neither a folder nor a Hugging Face name"):
        hub.find_export("../no such folder")
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("change", [{"recipe": None}, {"recipe": 1}, {"rounding": "int8"}])
def test_a_stale_cached_export_is_made_again(default_export, checkpoint, publish, capsys, change):
    publish(checkpoint)
    folder = hub.find_export("owner/tiny")
    (folder / RECORD_FILE).write_text(json.dumps(json.loads((folder / RECORD_FILE).read_text()) | change))
    (folder / WEIGHTS_FILE).write_text("stale")
    assert contents(hub.find_export("owner/tiny")) == contents(default_export)
    assert "will be replaced" in capsys.readouterr().err


def test_an_earlier_release_s_cached_export_opens_without_the_network(tmp_path, publish, capsys):
    folder = shutil.copytree(tiny.FORMAT_1, tmp_path / "cache/nibble/models/owner--tiny/int4-v1")
    publish(None)
    assert hub.find_export("owner/tiny") == folder
    assert "Using the earlier export" in capsys.readouterr().err


def odd_shards(folder):
    shard(tiny.write_checkpoint(folder), "parts/w[{}].safetensors")
    fill(folder, {"added_tokens.json": b"{}", "additional_chat_templates/default.jinja": b"{{ messages }}"})


def stale_index(folder):
    shard(tiny.write_checkpoint(folder), "unread-{}.safetensors")
    shutil.copy(tiny.write_checkpoint(folder.with_name("other")) / "model.safetensors", folder)


def named_weights(folder):
    tiny.write_checkpoint(folder, transformers_weights="tuned.safetensors")
    (folder / "model.safetensors").rename(folder / "tuned.safetensors")


def auto_gptq(folder):
    tiny.write_checkpoint(folder, checkpoint_tensors("v1"), families.GROUPED_CONFIG)
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-64g.safetensors")
    (folder / "quantize_config.json").write_text(json.dumps(GPTQ | {"quant_method": None}))


def early_auto_awq(folder):
    tiny.write_checkpoint(folder, checkpoint_tensors("awq"), families.GROUPED_CONFIG)
    (folder / "quant_config.json").write_text('{"w_bit": 4, "q_group_size": 64, "version": "GEMM"}')


@pytest.mark.parametrize("write", [odd_shards, stale_index, named_weights, auto_gptq, early_auto_awq])
def test_the_hub_gives_the_files_that_a_folder_does_and_no_others(tmp_path, publish, write):
    write(source := tmp_path / "source")
    fill(
        source,
        dict.fromkeys(["unread.py", "unread.bin", "original/unread.safetensors", "model-unread.safetensors"], b""),
    )
    snapshot = publish(source)
    export(source, tmp_path / "out")
    assert contents(hub.find_export("owner/tiny")) == contents(tmp_path / "out")
    assert not list(snapshot.rglob("*unread*"))


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(tmp_path, publish):
    snapshot = publish(tiny.write_checkpoint(tmp_path / "source", model_type="dbrx"))
    with pytest.raises(ModelError, match=r"cannot export model_type dbrx, only .*qwen3_next\. Try onnxruntime-genai"):
        hub.find_export("owner/tiny")
    assert list(contents(snapshot)) == ["config.json"]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("o/m@v1.0", ("v1.0", None, None)),
        ("o/m@refs/pr/3", ("refs/pr/3", None, None)),
        ("o/m/a b/x[1].gguf", (None, "a b/x[1].gguf", None)),
        ("o/m:x.gguf", (None, "x.gguf", None)),
        ("o/m/a/x.gguf@team/next", ("team/next", "a/x.gguf", None)),
        ("o/m@v1/a/x.gguf", ("v1", "a/x.gguf", None)),
        ("o/m@refs/pr/3/x.gguf", ("refs/pr/3", "x.gguf", None)),
        ("o/m/x-00002-of-00003.gguf", (None, "x-00001-of-00003.gguf", None)),
        ("o/m:Q4_K_M", (None, None, "Q4_K_M")),
        ("o/m:Q4_K_M@v1", ("v1", None, "Q4_K_M")),
        ("o/m@v1:Q4_K_M", ("v1", None, "Q4_K_M")),
    ],
)
def test_a_name_carries_a_revision_and_a_file(text, parts):
    assert HubName.parse(text) == HubName("o/m", *parts) == HubName.parse(str(HubName("o/m", *parts)))


@pytest.mark.parametrize(
    "text", ["x.gguf", "models/x.gguf", "/o/m/x.gguf", "o/m/../x.gguf", "o/m@", "o/m@../x", "o/m/x"]
)
def test_other_names_are_refused(text):
    with pytest.raises(ModelError, match=r"is neither a f\w+ nor a Hugging Face name"):
        HubName.parse(text)


def test_each_revision_has_its_own_export(checkpoint, tmp_path, publish):
    publish(checkpoint)
    latest = hub.find_export("owner/tiny")
    publish(tiny.write_checkpoint(tmp_path / "other", max_position_embeddings=64), at="v1")
    assert Folder.open(hub.find_export("owner/tiny@v1")).context_length == 64 != Folder.open(latest).context_length
    with pytest.raises(ModelError, match="owner/tiny@v2 is not a folder, and downloading"):
        hub.find_export("owner/tiny@v2")


@pytest.fixture
def gguf_repository(tmp_path):
    folder = fill(
        tmp_path / "source", dict.fromkeys(["mmproj-Q4_0.gguf", "tiny-UD-Q4_0.gguf", "tiny-Q4_0_X.gguf"], b"")
    )
    ggufs.unpacked(folder, "Q4_0").rename(folder / "tiny-Q4_0.gguf")
    for name in ggufs.SPLIT:
        ggufs.unpacked(folder / "F32", name)
    return folder


@pytest.mark.parametrize(
    ("suffix", "files"),
    [
        ("/tiny-Q4_0.gguf@v1", ["tiny-Q4_0.gguf"]),
        ("@v1:q4_0", ["tiny-Q4_0.gguf"]),
        (f"@v1/F32/{ggufs.SPLIT[1]}", [f"F32/{name}" for name in ggufs.SPLIT]),
        (":F32@v1", [f"F32/{name}" for name in ggufs.SPLIT]),
    ],
)
def test_only_the_chosen_gguf_model_is_fetched(gguf_repository, tmp_path, publish, suffix, files):
    snapshot = publish(gguf_repository, at="v1")
    export(gguf_repository / files[0], tmp_path / "out")
    assert contents(folder := hub.find_export(f"owner/tiny{suffix}")) == contents(tmp_path / "out")
    assert sorted(contents(snapshot)) == files
    publish(None)
    assert hub.find_export(f"owner/tiny{suffix}") == folder


@pytest.mark.parametrize("suffix", ["", ":Q2_K", "/absent.gguf"])
@pytest.mark.parametrize("others", [{}, {"config.json": json.dumps(tiny.CONFIG).encode()}])
def test_a_repository_s_gguf_models_are_listed(gguf_repository, publish, suffix, others):
    snapshot = publish(fill(gguf_repository, others))
    with pytest.raises(
        ModelError, match=rf": F32/{ggufs.SPLIT[0]}, tiny-Q4_0.gguf, tiny-Q4_0_X.gguf, tiny-UD-Q4_0.gguf$"
    ):
        hub.find_export(f"owner/tiny{suffix}")
    assert not list(snapshot.rglob("*.gguf"))


def test_an_unsupported_split_model_is_refused_after_its_first_part(gguf_repository, publish):
    first = gguf_repository / "F32" / ggufs.SPLIT[0]
    first.write_bytes(first.read_bytes().replace(b"granitemoe", b"newfangled"))
    snapshot = publish(gguf_repository)
    with pytest.raises(ModelError, match=r"cannot export general\.architecture 'newfangled'"):
        hub.find_export("owner/tiny:F32")
    assert len(contents(snapshot)) == 1


@pytest.mark.usefixtures("publish")
@pytest.mark.parametrize("kind", ["gguf", "split", "folder", "folder of a gguf"])
def test_a_path_is_exported_once_and_again_when_a_file_changes(tmp_path, capsys, kind):
    if kind == "folder":
        path = tiny.write_checkpoint(tmp_path / "source")
        changing = path / "model.safetensors"
    else:
        paths = [ggufs.unpacked(tmp_path / "source", x) for x in (ggufs.SPLIT if kind == "split" else ["granitemoe"])]
        path, changing = paths[0].parent if kind == "folder of a gguf" else paths[0], paths[-1]
    first = contents(folder := hub.find_export(str(path)))
    assert hub.find_export(str(path)) == folder and capsys.readouterr().err.count("Exporting") == 1
    assert contents(hub.find_export(str(path), Choice(bits=4))) != first == contents(folder)
    before = changing.stat()
    changing.write_bytes(changing.read_bytes()[:-4] + bytes(4))
    os.utime(changing, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert hub.find_export(str(path)) == folder and contents(folder)[WEIGHTS_FILE] != first[WEIGHTS_FILE]
    changing.write_bytes(b"")
    with pytest.raises(ModelError, match="truncated"):
        hub.find_export(str(path))


@pytest.mark.usefixtures("publish")
def test_the_commands_and_load_take_a_gguf_file(tmp_path, capsys):
    path = str(ggufs.unpacked(tmp_path, "Q4_K_M"))
    with nibble.load(path, device="cpu") as model:
        (answer,) = model.generate([[{"role": "user", "content": "Hi"}]], max_tokens=4)
    assert main(["run", path, "--device=cpu", "--prompt=Hi", "--max-new-tokens=4"]) == 0
    assert capsys.readouterr().out.strip() == answer.text.strip() != ""
    (tmp_path / "text").write_text("Some words to score.")
    assert main(["perplexity", path, "--device=cpu", f"--text={tmp_path / 'text'}"]) == 0
