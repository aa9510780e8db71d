import json
from types import SimpleNamespace

import numpy as np
import pytest

import onnxruntime_ep_nibble as nibble
from nibble_models import calibration
from nibble_models.calibration import Calibration, sites
from nibble_models.calibration.feedback import Feedback, moments
from nibble_models.errors import ModelError
from nibble_models.export import export
from nibble_models.folder import RECORD_FILE, Folder
from nibble_models.matrix import Matrix
from nibble_models.quantize import quantize
from nibble_models.quantized import Form
from onnxruntime_ep_nibble.cli import main
from onnxruntime_ep_nibble.nodes.reference import _activate

from . import cases, saved, tiny
from .running import Steps, all_logits, export_f32
from .test_destination import contents
from .test_saved import assert_matches

INT4 = Form(4, 32)
TEXT = tiny.ANSWER_FILE.parent.with_name("prose.txt").read_text()
SWIGLU = {"activation_type": "swiglu", "activation_alpha": 1.0, "activation_beta": 0.0}
ACTIVATIONS = {
    "swiglu": SWIGLU,
    "clamped": SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 1.5},
    "geglu": {"activation_type": "geglu"},
    "relu2": {"activation_type": "relu2"},
}


@pytest.fixture(autouse=True)
def few_tokens(monkeypatch):
    monkeypatch.setattr(calibration, "_SEQUENCES", 8)
    monkeypatch.setattr(calibration, "_TOKENS_PER_SEQUENCE", 24)


def on_nibble(model, settings=None):
    return nibble.session(model, "cpu", sess_options=settings)


def correlated(random, tokens, size=128):
    mixing = np.random.default_rng(9).normal(size=(size, size)) * np.arange(1, size + 1)[:, None] ** -0.5
    return (random.normal(size=(tokens, size)) @ mixing / 2).astype(np.float32)


@pytest.mark.parametrize("form", [INT4, Form(4, 16), Form(4, 128)], ids=str)
def test_feedback_lowers_the_error_on_inputs_that_it_has_not_seen(form):
    random = np.random.default_rng(0)
    weights, unseen = random.normal(size=(200, 128)).astype(np.float32), correlated(random, 500)

    def error(result):
        return np.square(unseen @ (result.dequantize() - weights).T).sum()

    fed_back = Feedback(moments(correlated(random, 3000)), form).quantize(weights)
    assert error(fed_back) < 0.8 * error(quantize(weights, form))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("inputs", [np.zeros((9, 64)), np.ones((1, 64)), np.eye(64)[:3] * 1e9, np.zeros((0, 64))])
def test_inputs_that_say_little_still_give_close_weights(inputs):
    weights = np.random.default_rng(0).normal(size=(50, 64)).astype(np.float32)
    weights[3] = 0
    found = Feedback(moments(inputs), INT4).quantize(weights).dequantize()
    assert np.linalg.norm(found - weights) < 0.15 * np.linalg.norm(weights) and not found[3].any()


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_activation_is_the_operator_s(name):
    y = np.random.default_rng(0).normal(0, 3, (20, 64)).astype(np.float32)
    halves = (y, None) if name == "relu2" else (y[:, 0::2], y[:, 1::2])
    np.testing.assert_allclose(sites.activate(y, ACTIVATIONS[name]), _activate(*halves, ACTIVATIONS[name]), atol=1e-5)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("own_tokens", [0, 3, 40, 2000])
def test_an_expert_gains_however_rarely_it_is_chosen(name, own_tokens):
    """Its few tokens lie in one direction, and it is tested on others."""
    random, node, found = np.random.default_rng(0), ACTIVATIONS[name] | {"k": 1}, {}
    first = (random.normal(size=(64 if name == "relu2" else 128, 128)) / 11).astype(np.float32)
    first *= random.uniform(0.5, 2, (len(first), 1))
    second = (random.normal(size=(128, 64)) / 8).astype(np.float32)
    x, unseen = correlated(random, 4000), correlated(random, 2000)
    if own_tokens < 100:
        x[:own_tokens] = 3 * x[-1]
    scores = np.c_[np.arange(4000) < own_tokens, np.full(4000, 0.5)]
    layers = [[Matrix(each.shape, None, each.__getitem__)] * 2 for each in (first, second)]
    puts = [lambda _, codes, layer=layer: found.update({layer: codes.dequantize()}) for layer in (0, 1)]
    next(sites.Routed("x", "scores", layers, node, INT4, puts).jobs({"x": x, "scores": scores})).run()

    def error(one, other):
        outputs = [sites.activate(unseen @ a.T, node) @ b.T for a, b in ((one, other), (first, second))]
        return np.square(outputs[0] - outputs[1]).sum()

    assert error(found[0], found[1]) < 0.9 * error(*(quantize(each, INT4).dequantize() for each in (first, second)))


@pytest.mark.parametrize("case", [case for case in cases.CONFIGS if case.endswith("_tiny")])
def test_every_family_keeps_weights_that_4_bits_hold(tmp_path, monkeypatch, case):
    monkeypatch.setattr(sites, "_BALANCE", 0)  # It would take them off the grid.
    checkpoint = saved.write_checkpoint(tmp_path / "checkpoint", case)
    export_f32(checkpoint, tmp_path / "out", bits=4, calibration=Calibration(TEXT[:100], on_nibble))
    tokens = saved.Saved.read(case).tokens
    assert_matches(Steps(Folder.open(tmp_path / "out"), on_nibble).feed(tokens, len(tokens)), case)


@pytest.fixture(scope="module")
def rough(tmp_path_factory):
    """A checkpoint whose layers are off the grid and have correlated inputs, and its logits on another text."""
    random, root = np.random.default_rng(0), tmp_path_factory.mktemp("rough")
    weights = {
        name: x if x.ndim == 1 else (random.normal(size=x.shape) / 12).astype(np.float32)
        for name, x in tiny.tensors().items()
    }
    weights["model.embed_tokens.weight"] = quantize(correlated(random, tiny.VOCAB) / 4, INT4).dequantize()
    checkpoint, tokens = tiny.write_checkpoint(root / "checkpoint", weights), random.integers(256, size=400)
    export_f32(checkpoint, root / "precise", recipe="precise")
    return SimpleNamespace(checkpoint=checkpoint, tokens=tokens, logits=all_logits(root / "precise", tokens, on_nibble))


@pytest.mark.parametrize("options", [{}, {"bits": 4}, {"recipe": "small"}], ids=str)
def test_a_calibrated_export_is_closer_in_the_same_bytes(rough, tmp_path, monkeypatch, options):
    monkeypatch.setattr(calibration, "_SEQUENCES", 32)
    errors, sizes = [], []
    for name, calibrated in {"plain": None, "calibrated": Calibration(TEXT)}.items():
        export_f32(rough.checkpoint, tmp_path / name, calibration=calibrated, **options)
        errors.append(np.median(np.square(all_logits(tmp_path / name, rough.tokens, on_nibble) - rough.logits).sum(1)))
        sizes.append({file: len(data) for file, data in contents(tmp_path / name).items() if file != RECORD_FILE})
    assert errors[1] < 0.9 * errors[0] and sizes[0] == sizes[1]


@pytest.mark.parametrize("float_type", ["f16", "bf16"])
def test_the_command_gives_one_export_however_the_text_was_saved(rough, tmp_path, float_type):
    for name, data in {"clean": TEXT.encode(), "windows": TEXT.replace("\n", "\r\n").encode("utf-8-sig")}.items():
        (text := tmp_path / f"{name}.txt").write_bytes(data)
        flags = f"--calibrate={text}", f"--float={float_type}"
        assert main(["export", str(rough.checkpoint), str(tmp_path / name), *flags]) == 0
    assert contents(tmp_path / "clean") == contents(tmp_path / "windows")
    assert json.loads((tmp_path / "clean" / RECORD_FILE).read_text())["calibrated"]
    with nibble.load(tmp_path / "clean", "cpu") as model:
        assert len(model.generate(["a"], max_tokens=3, ignore_eos=True)[0].token_ids) == 3


@pytest.mark.parametrize(("data", "cause"), [(b" \n", "is empty"), ("é".encode("utf-16"), "is not UTF-8")])
def test_a_file_without_text_is_refused(checkpoint, tmp_path, capsys, data, cause):
    (tmp_path / "text").write_bytes(data)
    assert main(["export", str(checkpoint), str(tmp_path / "out"), f"--calibrate={tmp_path / 'text'}"]) == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_an_export_with_nothing_to_calibrate_is_refused(checkpoint, tmp_path):
    with pytest.raises(ModelError, match="nothing to calibrate"):
        export(checkpoint, tmp_path / "out", recipe="precise", calibration=Calibration(TEXT))


def test_a_long_text_is_sampled_from_all_over():
    pieces = calibration._pieces("a" * 500_000 + "b" * 500_000)
    assert len(pieces) == 48 and {len(piece) for piece in pieces} == {2048} and pieces[-1][0] == "b"
