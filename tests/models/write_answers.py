"""Rewrites answers/ with transformers and the quantizers' own code. Opt-in: docs/models.md has the commands."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from auto_round.export.export_to_awq.utils import WQLinear_GEMM
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from . import families, tiny
from .against_transformers import load, logits_of

N, K, GROUP = 32, 64, 32


def write_logits(case, config, tensors):
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        blocks, scales = (torch.from_numpy(tensors.pop(f"{name}_{part}")) for part in ("blocks", "scales"))
        tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).numpy()
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    with tempfile.TemporaryDirectory() as root:
        model = load(tiny.write_checkpoint(Path(root, case), tensors, config))
        np.save(families.answer_file(case), logits_of(model, tiny.TOKENS))


@torch.no_grad()
def packed_matrix(layout, bits):
    """A matrix as AutoRound saves it in this layout, and the weights that its own layer then computes with."""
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


def main():
    for case, config in families.CONFIGS.items():
        write_logits(case, config, families.tensors(case))
    write_logits("grouped", families.GROUPED_CONFIG, families.grouped()[0])
    matrices = packed_matrix("auto_round:auto_awq", 4)
    for layout in ("auto_round", "auto_round:auto_gptq"):
        for bits in (2, 3, 4, 8):
            matrices |= packed_matrix(layout, bits)
    np.savez_compressed(tiny.ANSWER_FILE.with_name("packed.npz"), **matrices)


if __name__ == "__main__":
    main()
