"""A Hugging Face name gives the export that the same files give as a folder."""

import json
import shutil

import pytest
from huggingface_hub.utils import filter_repo_objects

from nibble_models import hub
from nibble_models.errors import ModelError
from nibble_models.export import export
from nibble_models.folder import RECORD_FILE, WEIGHTS_FILE, Folder

from . import families, tiny
from .test_destination import contents, fill
from .test_export import shard
from .test_imports import GPTQ, checkpoint_tensors


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Serves a folder as owner/tiny. Returns the folder that the files are downloaded to."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def serve(folder):
        def download(name, allow_patterns):
            if name != "owner/tiny" or folder is None:
                raise ConnectionError("no route")
            files = contents(folder)
            wanted = filter_repo_objects(files, allow_patterns=allow_patterns)
            return fill(tmp_path / "snapshot", {name: files[name] for name in wanted})

        monkeypatch.setattr("huggingface_hub.snapshot_download", download)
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


@pytest.mark.parametrize("change", [{"recipe": None}, {"recipe": 1}, {"bits": 8}])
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
