"""Rewrites answers/ with transformers and the quantizers' own code. Opt-in: docs/models.md has the commands."""

import argparse
import copy
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from . import cases, families, saved, tiny
from .against_transformers import load, logits_of

N, K, GROUP = 32, 64, 32
NOISE = 4e-3  # On a router's input. Several times what f16 does to it.


def write_logits(case, config, tensors):
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        blocks, scales = (torch.from_numpy(tensors.pop(f"{name}_{part}")) for part in ("blocks", "scales"))
        tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).numpy()
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    with tempfile.TemporaryDirectory() as root:
        model = load(tiny.write_checkpoint(Path(root, case), tensors, config))
        np.save(families.answer_file(case), logits_of(model, tiny.TOKENS))


def write_saved(case):
    values = copy.deepcopy(cases.CONFIGS[case])
    kind = AutoModelForImageTextToText if "text_config" in values else AutoModelForCausalLM
    with tempfile.TemporaryDirectory() as root:
        model = kind.from_config(AutoConfig.for_model(**values))
        model.save_pretrained(root, save_original_format=case not in cases.STACKED)
        with safe_open(Path(root, "model.safetensors"), "numpy") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
        is_published = case.endswith("_real")
        found = saved.Saved(
            cases.CONFIGS[case] if is_published else json.loads(Path(root, "config.json").read_text()), shapes
        )
        model = load(tiny.write_checkpoint(Path(root, case), found.tensors(), found.config), kind)
        tokens = clear_tokens(model)
        replace(found, tokens=tokens, logits=logits_of(model, tokens)[:, saved.COLUMNS]).write(case)


def clear_tokens(model):
    """Random ones, drawn again until no choice of experts is so close that 16 bits could make it go the other way."""
    random, close = np.random.RandomState(0), np.ones(sum(saved.PIECES), bool)
    tokens = np.zeros(len(close), int)
    torch.manual_seed(0)
    noise = 1 + NOISE * torch.randn(64, 1, model.config.get_text_config().hidden_size)

    def mark_close(router, inputs):
        x = inputs[0].reshape(len(tokens), -1)
        chosen = router.forward((x * noise).flatten(0, 1), *inputs[1:])[2].sort().values.view(len(noise), len(x), -1)
        close[(chosen != chosen[0]).any(0).any(-1).numpy()] = True

    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    hooks = [router.register_forward_pre_hook(mark_close) for router in routers]
    while close.any():
        tokens[close] = random.randint(1, tiny.STOP, close.sum())
        close[:] = False
        logits_of(model, tokens.tolist())
    for hook in hooks:
        hook.remove()
    return tokens.tolist()


@torch.no_grad()
def packed_matrix(layout, bits):
    """A matrix as AutoRound saves it in this layout, and the weights that its own layer then computes with."""
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    random = np.random.RandomState(bits)
    codes, zeros = random.randint(0, 2**bits, (N, K)), random.randint(1, 2**bits, (N, K // GROUP))
    scales = (random.randint(1, 8, zeros.shape) / 64).astype(np.float32)  # Keeps every weight exact in f16.
    linear = torch.nn.Linear(K, N, bias=False)
    linear.weight.copy_(torch.from_numpy(families.dequantized(codes, zeros, scales, GROUP)))
    scales, zeros = torch.from_numpy(scales), torch.from_numpy(zeros)
    if layout == "auto_round:auto_awq":
        layer = WQLinear_GEMM.from_linear(linear, bits, GROUP, scales=scales.T, zeros=zeros.T, device="cpu")
    else:
        layer = (qlinear_torch if layout == "auto_round" else qlinear_torch_zp).QuantLinear(bits, GROUP, K, N, False)
        layer.device = "cpu"
        layer.pack(linear, scales, zeros, device="cpu")
    weights = layer(torch.eye(K, dtype=torch.float16)[None])[0].T
    assert torch.equal(weights.float(), linear.weight)
    found = {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales")} | {"dequantized": weights}
    return {f"{layout}/{bits}.{name}": tensor.contiguous().numpy() for name, tensor in found.items()}


def write_others():
    for case, config in families.CONFIGS.items():
        write_logits(case, config, families.tensors(case))
    write_logits("grouped", families.GROUPED_CONFIG, families.grouped()[0])
    matrices = packed_matrix("auto_round:auto_awq", 4)
    for layout in ("auto_round", "auto_round:auto_gptq"):
        for bits in (2, 3, 4, 8):
            matrices |= packed_matrix(layout, bits)
    np.savez_compressed(tiny.ANSWER_FILE.with_name("packed.npz"), **matrices)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="only these of cases.py")
    chosen = parser.parse_args().cases
    for case in chosen or cases.CONFIGS:
        write_saved(case)
    if not chosen:
        write_others()
