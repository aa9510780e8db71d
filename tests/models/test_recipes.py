import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxruntime_ep_nibble as nibble
from nibble_models.errors import ModelError
from nibble_models.export import export
from nibble_models.folder import GRAPH_FILE, WEIGHTS_FILE, Folder
from nibble_models.graph import Graph
from nibble_models.matrix import Matrix
from nibble_models.placement import nodes_elsewhere
from nibble_models.recipes import RECIPES, Choice
from nibble_models.rounding import Rounder
from onnxruntime_ep_nibble.cli import main
from onnxruntime_ep_nibble.nodes.reference import worst_row_error

from . import cases, saved, tiny
from .running import Steps, all_logits, export_f32, plain_session
from .test_saved import assert_matches

pytestmark = pytest.mark.usefixtures("float_activations")


def forms(folder):
    """The bits and the block sizes, by the part of the model."""
    found = {}
    for node in onnx.load(folder / GRAPH_FILE, load_external_data=False).graph.node:
        stated = {attribute.name: attribute.i for attribute in node.attribute}
        if "block_size" in stated:
            parts = node.name.split("/")
            part = (
                "experts"
                if node.op_type == "QMoE"
                else next(x for x in parts[1:] if not x.startswith(("model", "layers")))
            )
            found.setdefault(part, set()).add(
                (stated.get("bits") or stated["expert_weight_bits"], stated["block_size"])
            )
    return found


def widths(folder):
    return {part: {bits for bits, _ in found} for part, found in forms(folder).items()}


@pytest.mark.parametrize("case", [case for case in cases.CONFIGS if case.endswith("_tiny")])
def test_the_default_has_4_bits_for_the_bulk_of_every_family_and_8_for_the_rest(tmp_path, case):
    export(saved.write_checkpoint(tmp_path / "checkpoint", case), tmp_path / "out")
    found = widths(tmp_path / "out")
    assert found.pop("experts" if "experts" in found else "mlp") == {4}
    assert {"attn", "lm_head", "embed_tokens"} <= found.keys() and set.union(*found.values()) == {8}


@pytest.mark.parametrize("case", ["qwen3_5_moe_tiny", "gemma4_tiny", "llama_tiny"])
@pytest.mark.parametrize(
    "options", [{"recipe": name} for name in RECIPES] + [{"block_size": size} for size in (16, 64)], ids=str
)
def test_each_choice_runs_whole_on_nibble_and_keeps_what_blocks_of_32_hold(tmp_path, case, options):
    checkpoint = saved.write_checkpoint(tmp_path / "checkpoint", case)
    export_f32(checkpoint, tmp_path / "out", **options)
    tokens, folder = saved.Saved.read(case).tokens, Folder.open(tmp_path / "out")
    steps = Steps(folder, lambda model: nibble.session(model, "cpu"))
    logits = steps.feed(tokens, len(tokens))
    assert not nodes_elsewhere(steps.runner.session)
    if case != "gemma4_tiny":  # ONNX Runtime has no kernel for its experts.
        np.testing.assert_allclose(logits, Steps(folder, plain_session).feed(tokens, len(tokens)), atol=1e-3)
    if options in ({"recipe": "balanced"}, {"recipe": "precise"}):
        assert_matches(logits, case)


def test_the_recipes_go_from_smallest_to_largest_and_blocks_divide_rows(checkpoint, tmp_path):
    for name in RECIPES:
        export(checkpoint, tmp_path / name, recipe=name)
    small, balanced, precise = ((tmp_path / name / WEIGHTS_FILE).stat().st_size for name in RECIPES)
    assert small <= balanced < precise
    assert forms(tmp_path / "small")["attn"] == {(8, 128)}
    assert forms(tmp_path / "small")["experts"] == {(4, 32)}  # They are 96 wide.


def test_bits_and_a_block_size_are_for_every_matrix(checkpoint, tmp_path):
    assert main(["export", str(checkpoint), str(tmp_path / "out"), "--bits=4", "--block-size=16"]) == 0
    assert set.union(*forms(tmp_path / "out").values()) == {(4, 16)}


def test_load_and_run_export_a_checkpoint_once_for_each_choice(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    nibble.load(checkpoint, "cpu").close()
    nibble.load(checkpoint, "cpu", recipe="precise").close()
    for flag in ("--recipe=precise", "--bits=4"):
        assert main(["run", str(checkpoint), flag, "--device=cpu", "--prompt=a", "--max-new-tokens=1"]) == 0
    found = [widths(path.parent) for path in tmp_path.glob(f"cache/**/{GRAPH_FILE}")]
    assert sorted((*each["experts"], *each["attn"]) for each in found) == [(4, 4), (4, 8), (8, 8)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"recipe": "tiny"}, "no recipe 'tiny', only small, balanced, precise"),
        ({"bits": True}, "only 4 or 8"),
        ({"block_size": 48}, "blocks of 48, only 16, 32, 64, 128"),
        ({"recipe": "small", "bits": 8}, "not both"),
        ({"recipe": "small"}, "exported already"),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(exported, options, cause):
    with pytest.raises(ModelError, match=cause):
        nibble.load(exported, "cpu", **options)


def test_the_weights_of_a_router_s_large_channels_are_kept_closest(tmp_path):
    random, errors = np.random.default_rng(0), []
    weights, router = (random.normal(size=(n, tiny.HIDDEN)).astype(np.float32) for n in (2000, 8))
    router[:, ::40] *= 6

    class Keeping(Rounder):
        def rounded(self, *arguments):
            found = super().rounded(*arguments)
            errors.append(np.square(found.dequantize() - weights)[:, ::40].mean())
            return found

    with (tmp_path / "weights").open("wb") as file:
        rounder, graph = Keeping(Choice(bits=4).resolve(has_experts=True)), Graph(file)
        rounder.note_router("x", router)
        for x in ("x", "other"):
            rounder.store(graph, x, Matrix(weights.shape, None, weights.__getitem__), "mlps", x)
    assert errors[0] < 0.6 * errors[1]


@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_BASIC"])
def test_the_rotary_tables_are_right_whether_or_not_they_are_computed_at_load(exported, level):
    settings = ort.SessionOptions()
    settings.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    session = nibble.session(exported / GRAPH_FILE, "cpu", sess_options=settings)
    assert (
        worst_row_error(all_logits(exported, tiny.TOKENS, lambda _: session), np.load(tiny.ANSWER_FILE))
        < tiny.TOLERANCE
    )
    assert level == "ORT_DISABLE_ALL" or not nodes_elsewhere(session)
