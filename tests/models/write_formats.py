"""Rewrites answers/format_*.npz with each format's own quantizer. Opt-in: docs/formats.md has the commands."""

import copy
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations import finegrained_fp8
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from . import tiny
from .saved import COLUMNS
from .stored_formats import MODULE, SHAPE, Stored, original, read_folder, store

_SMALL = dict(vocab_size=tiny.VOCAB, hidden_size=64, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
_SMALL |= dict(intermediate_size=32, max_position_embeddings=64, tie_word_embeddings=True, pad_token_id=0)
_SMALL |= dict(bos_token_id=257, eos_token_id=tiny.STOP)
_MOE = _SMALL | dict(num_experts_per_tok=2)
# fmt: off
CONFIGS = {
    "llama": _SMALL | dict(hidden_size=SHAPE[1], intermediate_size=SHAPE[0]),
    "qwen3_moe": _MOE | dict(num_experts=3, moe_intermediate_size=32),
    "mixtral": _MOE | dict(num_local_experts=3),
    "granitemoe": _MOE | dict(num_local_experts=3),
    "gpt_oss": _MOE | dict(num_local_experts=3, head_dim=32, layer_types=["full_attention"]),
    "gemma4_text": _SMALL | dict(
        num_experts=3, top_k_experts=2, moe_intermediate_size=32, enable_moe_block=True, head_dim=32,
        global_head_dim=32, hidden_size_per_layer_input=0, layer_types=["full_attention"],
    ),
    "deepseek_v3": _MOE | dict(
        n_routed_experts=2, n_group=1, topk_group=1, first_k_dense_replace=0, moe_intermediate_size=32,
        q_lora_rank=None, kv_lora_rank=32, qk_rope_head_dim=16, qk_nope_head_dim=16, v_head_dim=16,
        num_key_value_heads=2,
    ),
}
INTEGERS = {
    **{f"int{bits}_zeros": dict(num_bits=bits, group_size=32, symmetric=False) for bits in (2, 3, 4, 5, 6, 7, 8)},
    "int4_channel": dict(num_bits=4, strategy="channel", symmetric=False),
    "int8_tensor": dict(num_bits=8, strategy="tensor", symmetric=False),
}
# fmt: on
RAGGED = [16, 48]


@torch.no_grad()
def new_model(kind, dtype=torch.float32):
    """Its embedding has four values, which every recipe holds exactly and which take little room."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **copy.deepcopy(CONFIGS[kind])))
    for name, weights in model.named_parameters():
        if "embed" in name:
            weights.copy_(torch.randint(-2, 2, weights.shape) / 16)
        elif weights.ndim > 1:
            weights.normal_(0, 0.15)
        else:
            weights.uniform_(0.5, 1.5)
    if kind == "llama":
        model.get_submodule(MODULE).weight.copy_(torch.from_numpy(original()))
    model.config.architectures = [type(model).__name__]
    return model.to(dtype).eval()


@torch.no_grad()
def logits_of(model):
    return model(torch.tensor([tiny.TOKENS]), use_cache=False).logits[0, :, COLUMNS].numpy()


def stored(kind, save, dequantize):
    """`save` quantizes a model into a folder. `dequantize` takes a module's tensors from there, by their last names."""
    with tempfile.TemporaryDirectory() as root:
        save(new_model(kind, torch.bfloat16 if kind == "llama" else torch.float32), Path(root))
        tensors = load_file(Path(root, "model.safetensors"))
        files, kept = read_folder(Path(root), MODULE if kind == "llama" else "")
    modules = [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]
    values = {
        x: dequantize({k.removeprefix(f"{x}."): t for k, t in tensors.items() if k.startswith(x)}) for x in modules
    }
    if kind == "llama":
        files["config.json"] = {"quantization_config": files["config.json"]["quantization_config"]}
        return Stored(files, kept, values[MODULE].numpy())
    model = new_model(kind)
    unquantized = logits_of(model)
    for module, matrix in values.items():
        weights_of(model, module).data.copy_(matrix)
    return Stored(files, kept, logits_of(model), unquantized)


def weights_of(model, module):
    """transformers stacks the experts that the quantizers take apart."""
    parent, is_expert, rest = module.replace("block_sparse_moe", "mlp").partition(".experts.")
    if not is_expert:
        return model.get_submodule(parent).weight
    experts, (index, name) = model.get_submodule(f"{parent}.experts"), rest.split(".")
    is_down, is_up = name in ("down_proj", "w2"), name in ("up_proj", "w3")
    both = (experts.down_proj if is_down else experts.gate_up_proj)[int(index)]
    if model.config.model_type == "gpt_oss":
        return both.T if is_down else both.T[int(is_up) :: 2]
    return both if is_down else both.chunk(2)[is_up]


def compressed_tensors():
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationScheme, dequantize, preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    def case(kind, *groups):
        """Each group is a preset or settings, with its targets. Of two, only the first has packed codes."""
        schemes = [
            preset_name_to_scheme(x, targets) if isinstance(x, str) else QuantizationScheme(targets=targets, weights=x)
            for x, targets in groups
        ]

        def save(model, folder):
            named = {f"group_{index}": scheme for index, scheme in enumerate(copy.deepcopy(schemes))}
            recipe = QuantizationModifier(config_groups=named, ignore=["lm_head", "re:.*router.*"])
            model.save_pretrained(folder / "floats")
            model = AutoModelForCausalLM.from_pretrained(folder / "floats")
            oneshot(model=model, recipe=recipe, pipeline="datafree")
            model.save_pretrained(folder)

        def values(parts):
            scheme = schemes[0] if "weight_packed" in parts else schemes[-1]
            compressor = BaseCompressor.get_value_from_registry(infer_module_format(torch.nn.Linear, scheme).value)
            if "weight_global_scale" in parts:  # Its own `decompress` rounds these to bf16.
                codes, factor = parts["weight_packed"], parts["weight_global_scale"]
                codes = unpack_fp4_from_uint8(codes, len(codes), 2 * codes.shape[1], torch.float32)
                return dequantize(codes, parts["weight_scale"].float(), args=scheme.weights, global_scale=factor)
            parts = {name: x.float() if x.dtype == torch.bfloat16 else x for name, x in parts.items()}
            return compressor.decompress(parts, scheme)["weight"].float()

        return stored(kind, save, values)

    presets = ("W4A16", "W8A16", "W8A8", "FP8_DYNAMIC", "NVFP4A16", "MXFP4A16", "MXFP8A16")
    matrices = {name.lower(): name for name in presets} | INTEGERS
    matrices["fp8_tensor"] = dict(num_bits=8, type="float", strategy="tensor")
    matrices["fp8_block"] = dict(num_bits=8, type="float", strategy="block", block_structure=RAGGED)
    found = {f"matrix/ct_{name}": case("llama", (x, ["re:.*(gate|up)_proj"])) for name, x in matrices.items()}
    return found | {
        "model/ct_int4": case("gpt_oss", (INTEGERS["int4_zeros"], ["Linear"])),
        "model/ct_nvfp4": case("gemma4_text", ("NVFP4A16", ["Linear"])),
        "model/ct_mixed": case("mixtral", ("MXFP4A16", ["re:.*experts.*proj"]), ("W8A8", ["re:.*self_attn.*proj"])),
    }


def modelopt():
    torch.jit.script = lambda function: function  # ModelOpt still asks for it.
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor

    def values(parts):
        codes, scales = parts["weight"], parts["weight_scale"]
        shape = torch.Size([len(codes), codes.shape[1] * (1 + (codes.dtype == torch.uint8))])
        if codes.dtype == torch.uint8:
            kind, size = (NVFP4QTensor, 16) if "weight_scale_2" in parts else (MXFP4QTensor, 32)
            own = dict(double_scale=parts.get("weight_scale_2"), block_sizes={-1: size})
        else:
            kind, own = MXFP8QTensor if scales.dtype == torch.uint8 else FP8QTensor, {}
            scales = scales[:, None] if scales.ndim == 1 else scales
        return kind(shape, torch.float32, codes).dequantize(scale=scales, **own).reshape(shape)

    def case(kind, name, *changes):
        def save(model, folder):
            settings = copy.deepcopy(getattr(mtq, f"{name}_CFG"))
            settings["quant_cfg"] += changes
            mtq.quantize(model, settings, lambda model: model(torch.arange(64)[None], use_cache=False))
            export_hf_checkpoint(model, export_dir=folder)

        return stored(kind, save, values)

    names = ("NVFP4_DEFAULT", "FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP4_DEFAULT", "MXFP8_DEFAULT")
    only_one = {"quantizer_name": "*down_proj*", "enable": False}  # Its rows are not whole blocks.
    found = {f"matrix/modelopt_{x.lower().removesuffix('_default')}": case("llama", x, only_one) for x in names}
    fp8 = [{"quantizer_name": f"*self_attn*{x}_quantizer", "cfg": {"num_bits": (4, 3)}} for x in ("weight", "input")]
    return found | {
        "model/modelopt_nvfp4": case("qwen3_moe", "NVFP4_DEFAULT", *mtq.FP8_KV_CFG["quant_cfg"]),
        "model/modelopt_mixed": case("mixtral", "NVFP4_DEFAULT", *fp8),
    }


def transformers_fp8():
    FineGrainedFP8HfQuantizer.validate_environment = lambda *_, **__: None  # It wants a GPU, but only to run.

    def matrix(block, **options):
        """transformers quantizes only whole blocks, so the matrix is padded first, as DeepSeek's are."""
        settings = FineGrainedFP8Config(weight_block_size=block, **options)
        quantizer, padded = SimpleNamespace(quantization_config=settings), torch.zeros(32, 192)
        padded[: SHAPE[0], : SHAPE[1]] = torch.from_numpy(original())
        padded = padded[:, : 144 if block == RAGGED else SHAPE[1]]
        codes, scales = finegrained_fp8.Fp8Quantize(quantizer).convert({"m.weight": padded}).values()
        values = finegrained_fp8.Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
        codes, values = (x[: SHAPE[0], : SHAPE[1]].contiguous() for x in (codes, values))
        with tempfile.TemporaryDirectory() as root:
            save_file({f"{MODULE}.weight": codes, f"{MODULE}.weight_scale_inv": scales}, f"{root}/model.safetensors")
            files = {"config.json": {"quantization_config": settings.to_dict()}}
            return Stored(files, read_folder(Path(root))[1], values.numpy())

    def model(kind):
        floats, settings = new_model(kind), FineGrainedFP8Config(weight_block_size=(16, 32))
        with tempfile.TemporaryDirectory() as root:
            floats.save_pretrained(f"{root}/floats")
            quantized = AutoModelForCausalLM.from_pretrained(f"{root}/floats", quantization_config=settings)
            quantized.save_pretrained(root)
            files, tensors = read_folder(Path(root))
        unquantized, state = logits_of(floats), quantized.state_dict()
        for name, weights in floats.named_parameters():
            if (scales := state.get(f"{name}_scale_inv")) is not None:
                weights.data.copy_(finegrained_fp8.Fp8Dequantize(None)._dequantize_one(state[name], scales))
        return Stored(files, tensors, logits_of(floats), unquantized)

    matrices = {"block": matrix(RAGGED), "e8m0": matrix([16, 64], scale_fmt="ue8m0"), "tensor": matrix(None)}
    found = {f"matrix/fp8_{name}": x for name, x in matrices.items()}
    return found | {"model/fp8": model("deepseek_v3"), "model/fp8_stacked": model("granitemoe")}


if __name__ == "__main__":
    tools = {"compressed_tensors": compressed_tensors, "modelopt": modelopt, "fp8": transformers_fp8}
    for tool in sys.argv[1:] or tools:
        store(tool, tools[tool]())
