"""Writes genai_exports.tar.xz: onnxruntime-genai's exports of tiny random checkpoints, with transformers' logits.

It needs torch, transformers, accelerate and onnxruntime-genai:

    python -m tests.engine.write_genai_exports
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime_genai.models
import torch
import transformers

from tests.models import tiny

sys.path.insert(0, str(Path(onnxruntime_genai.models.__file__).parent))
import builder
from builders.gptoss import GPTOSSModel

ARCHIVE = str(Path(__file__).with_name("genai_exports"))
SIZES = {
    "vocab_size": tiny.VOCAB,
    "hidden_size": 64,
    "moe_intermediate_size": 128,
    "num_experts": 4,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 96,
    "eos_token_id": tiny.STOP,
}
DENSE = {key: size for key, size in SIZES.items() if key not in ("moe_intermediate_size", "num_experts")}
QWEN = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "num_experts_per_tok": 2,
    "shared_expert_intermediate_size": 64,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]},
}
GEMMA = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 4,
    "head_dim": 32,
    "global_head_dim": 64,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "enable_moe_block": True,
    "top_k_experts": 2,
    "intermediate_size": 64,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 5.0,
}
LFM2 = {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1, "num_experts_per_tok": 2}
YARN = {"rope_type": "yarn", "rope_theta": 1.5e5, "factor": 2.0, "original_max_position_embeddings": 4096}
YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
GPT_OSS = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 4,
    "head_dim": 64,
    "intermediate_size": 64,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "rope_parameters": YARN,
}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "num_position_embeddings": 16}
FAMILIES = {
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", {"text_config": SIZES | QWEN, "vision_config": VISION}),
    "gemma4": ("Gemma4ForConditionalGeneration", {"text_config": SIZES | GEMMA}),
    "lfm2_moe": ("Lfm2MoeForCausalLM", SIZES | LFM2 | {"intermediate_size": 64}),
    "gpt_oss": ("GptOssForCausalLM", DENSE | GPT_OSS),
    "qwen3": ("Qwen3ForCausalLM", DENSE | {"intermediate_size": 64, "head_dim": 32}),
}
# The builder's provider and its extra options.
FORMS = {"cpu": ("cpu", []), "cuda": ("cuda", [])}
PAGED_FORMS = {
    "cuda": ("cuda", []),
    "paged": ("cuda", ["use_paged_attention=true"]),
    "paged_pruned": ("cuda", ["use_paged_attention=true", "prune_lm_head=true", "paged_block_size=16"]),
}
QWEN_FORMS = {
    "options": ("cuda", ["linear_attn_op=gated_delta_net", "prune_lm_head=true", "fuse_mlp_gate_up=true"]),
    "bf16": ("cuda", ["use_cuda_bf16=true"]),
}
FORMS_OF = {"qwen3_5_moe": FORMS | QWEN_FORMS | PAGED_FORMS, "gpt_oss": PAGED_FORMS, "qwen3": PAGED_FORMS}


def randomize(model, random):
    """int4 holds the matrices exactly. Their blocks are few, which keeps the archive small."""
    blocks = tiny.exact_matrix(random, 16, 32)
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1 and tensor.shape[-1] % 32 == 0:
            values = blocks[random.randint(len(blocks), size=tensor.numel() // 32)]
        elif (tensor == 1).all():
            values = random.uniform(0.5, 1.5, tensor.numel())
        else:
            values = random.normal(0, 0.05 if name.endswith("expert_bias") else 0.3, tensor.numel())
        tensor.copy_(torch.tensor(values).bfloat16().reshape(tensor.shape))


def details_with_one_head_size(*arguments, read=builder.get_hf_details):
    """The builder cannot read the settings that transformers keeps for each of Gemma 4's layers."""
    details = read(*arguments)
    if details["hf_config"].model_type == "gemma4":
        text = details["hf_config"].text_config
        text.per_layer_config = None
        text.global_head_dim, text.num_global_key_value_heads = GEMMA["global_head_dim"], 1
    return details


def use_float_experts(model):
    """The builder reads gpt-oss's experts only from MXFP4. Their blocks run along the middle axis."""
    experts = [(layer.mlp.experts.gate_up_proj, layer.mlp.experts.down_proj) for layer in model.model.layers]
    for tensor in (tensor for layer in experts for tensor in layer):
        tensor.copy_(tensor.reshape(tensor.mT.shape).mT.clone())
    GPTOSSModel.load_mxfp4_experts = lambda _, layer, decode: [each.mT.contiguous() for each in experts[layer]]


def write_family(name, root):
    kind, random = getattr(transformers, FAMILIES[name][0]), np.random.RandomState(0)
    model = kind(kind.config_class(**FAMILIES[name][1])).eval()
    randomize(model, random)
    if name == "gpt_oss":
        use_float_experts(model)
    checkpoint = tiny.write_checkpoint(root / "checkpoints" / name)
    model.save_pretrained(checkpoint)
    tokens = random.randint(256, size=20)
    logits = model(input_ids=torch.tensor(tokens[None]), use_cache=False).logits[0].numpy()
    np.savez(root / "exports" / f"{name}.npz", tokens=tokens, logits=logits)
    for form, (provider, options) in FORMS_OF.get(name, FORMS).items():
        folder = root / "exports" / f"{name}-{form}"
        arguments = None, str(checkpoint), str(folder), "int4", provider, str(root / "cache")
        builder.create_model(*arguments, **builder.parse_extra_options(*arguments, ["hf_token=false", *options]))
        for file in checkpoint.glob("tokenizer*"):
            shutil.copy(file, folder)
        (folder / "chat_template.jinja").unlink(missing_ok=True)


if __name__ == "__main__":
    builder.get_hf_details = details_with_one_head_size
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        Path(temporary, "exports").mkdir()
        for family in FAMILIES:
            write_family(family, Path(temporary))
        shutil.make_archive(ARCHIVE, "xztar", Path(temporary, "exports"))
