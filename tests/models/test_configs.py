"""A config.json means what transformers takes it to mean."""

import copy
import dataclasses
import json
from pathlib import Path
from random import Random

import numpy as np
import pytest
from transformers import AutoConfig

from nibble_models.config import Config
from nibble_models.errors import ModelError
from nibble_models.families import FAMILIES

from . import cases

YARN = {"rope_type": "yarn", "factor": 4.0}
ROPES = [
    None,
    {},
    {"rope_theta": 300.0},
    {"factor": 2.0},
    {"type": "linear", "factor": 2.0},
    {"type": "linear", **YARN, "rope_theta": 700.0},
    YARN | {"original_max_position_embeddings": 64, "truncate": False, "beta_fast": 8.0},
]
CHOICES = {
    "vocab_size": [96, 1000],
    "hidden_size": [1024, 2048],
    "intermediate_size": [64, 96],
    "moe_intermediate_size": [128],
    "num_hidden_layers": [1, 3],
    "num_attention_heads": [16, 32],
    "num_key_value_heads": [2, 16],
    "head_dim": [32, 128],
    "num_local_experts": [10, 12],
    "num_experts": [14, 16],
    "num_experts_per_tok": [1, 3],
    "max_position_embeddings": [512, 8192],
    "original_max_position_embeddings": [128],
    "rms_norm_eps": [1e-3],
    "rope_theta": [500.0],
    "rope_scaling": ROPES,
    "rope_parameters": ROPES,
    "sliding_window": [7, None],
    "attention_multiplier": [0.5],
    "embedding_multiplier": [3],
    "residual_multiplier": [0.25],
    "logits_scaling": [8],
    "clip_qkv": [2.0, None],
    "swiglu_limit": [3.0],
    "swiglu_alpha": [1.5],
    "hidden_act": ["silu", "swish"],
    "eos_token_id": [9, [3, 4], None],
    "bos_token_id": [5, None],
    "pad_token_id": [6, None],
    **{key: [False, True] for key in ("tie_word_embeddings", "attention_bias", "use_sliding_window", "norm_topk_prob")},
}


def expected_settings(config):
    """As each family's modeling file reads its config."""
    family = config.model_type
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    expected = {
        "layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "vocab_size": config.vocab_size,
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads,
        "head_size": head_size,
        "experts": config.num_experts if family in ("qwen3_moe", "olmoe") else config.num_local_experts,
        "experts_per_token": config.num_experts_per_tok,
        "expert_width": config.moe_intermediate_size if family == "qwen3_moe" else config.intermediate_size,
        "norm_epsilon": config.rms_norm_eps,
        "tied_embedding": config.tie_word_embeddings,
        "attention_bias": family != "mixtral" and config.attention_bias,
        "attention_scale": config.attention_multiplier if family == "granitemoe" else head_size**-0.5,
        "window": None if family in ("granitemoe", "olmoe") else config.sliding_window,
        "qkv_limit": config.clip_qkv if family == "olmoe" else None,
        "normalize_routing": config.norm_topk_prob if family in ("qwen3_moe", "olmoe") else True,
    }
    if family == "granitemoe":
        expected |= {"embedding_scale": config.embedding_multiplier, "residual_scale": config.residual_multiplier}
        expected |= {"logits_scale": 1 / config.logits_scaling}
    if family == "gpt_oss":
        expected["full_attention_layers"] = {i for i, kind in enumerate(config.layer_types) if kind == "full_attention"}
        expected["activation"] = dict(activation_type="swiglu", swiglu_fusion=1, swiglu_limit=config.swiglu_limit)
        expected["activation"] |= dict(activation_alpha=config.swiglu_alpha, activation_beta=1)
    return expected


def read(family, values):
    return FAMILIES[family].decoder(Config(Path("config.json"), values))


def attention_of(model):
    return model.layers[0][0].block


def found_settings(model):
    (first, second), attention = model.layers[0], attention_of(model)
    router, experts = second.block.router, second.block.experts
    found = vars(model) | vars(attention) | {"layers": len(model.layers), "norm_epsilon": first.norm.epsilon}
    found |= {"experts": router.experts, "experts_per_token": router.chosen, "normalize_routing": router.normalize}
    found |= {"expert_width": experts.width, "activation": experts.attributes(), "residual_scale": first.factor}
    found["full_attention_layers"] = {i for i, layer in enumerate(model.layers) if not layer[0].block.window}
    return found | {"attention_bias": attention.qkv_bias and attention.out_bias, "attention_scale": attention.scale}


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe", "mixtral", "olmoe", "gpt_oss"])
def test_random_configs_are_read_as_transformers_reads_them(family):
    random = Random(family)
    for share in [0] + [random.random() for _ in range(300)]:
        values = {key: random.choice(choices) for key, choices in CHOICES.items() if random.random() < share}
        if family == "gpt_oss" and values.get("sliding_window", 1) is None:  # It would fail to run there too.
            del values["sliding_window"]
        theirs, ours = AutoConfig.for_model(family, **copy.deepcopy(values)), read(family, values)
        expected = expected_settings(theirs)
        assert {key: found_settings(ours)[key] for key in expected} == expected, values

        completed = FAMILIES[family].complete(Config(Path("config.json"), values)).values
        assert all(
            completed.get(key) == getattr(theirs, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")
        )

        theirs.standardize_rope_params()  # As it does again before it computes the frequencies.
        stated = {"rope_parameters": theirs.rope_parameters, "max_position_embeddings": theirs.max_position_embeddings}
        rotary = attention_of(read(family, stated | {"head_dim": attention_of(ours).head_size})).rotary
        np.testing.assert_equal(dataclasses.asdict(attention_of(ours).rotary), dataclasses.asdict(rotary), str(values))


# What a family's defaults lack to make a model that can be exported.
NEEDED = {
    "deepseek_v2": {"num_experts_per_tok": 6, "moe_intermediate_size": 64},
    "gemma4_text": {"hidden_size_per_layer_input": 0},
    "gemma4": {"text_config": {"hidden_size_per_layer_input": 0}},
    "glm4_moe": {"head_dim": 128},
    "granitemoehybrid": {"position_embedding_type": "rope", "layer_types": ["mamba", "attention"] * 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "nemotron_h": {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 64},
    "qwen3_5_moe": {"text_config": {}},
}


@pytest.mark.parametrize(
    "values", [*({"model_type": family} | NEEDED.get(family, {}) for family in FAMILIES), *cases.CONFIGS.values()]
)
def test_a_config_means_the_same_once_transformers_has_completed_and_saved_it(values):
    completed = json.loads(AutoConfig.for_model(**copy.deepcopy(values)).to_json_string(use_diff=False))
    np.testing.assert_equal(*(dataclasses.asdict(read(values["model_type"], each)) for each in (values, completed)))


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("llama_tiny", {"partial_rotary_factor": 0.5}),
        ("qwen3_tiny", {"layer_types": ["full_attention", "chunked_attention"]}),
        ("qwen3_5_moe_tiny", {"attn_output_gate": False}),
        ("qwen3_5_moe_tiny", {"norm_topk_prob": False}),
        ("qwen3_next_tiny", {"linear_num_value_heads": 5}),
        ("gemma4_tiny", {"hidden_size_per_layer_input": 256}),
        ("gemma4_tiny", {"num_kv_shared_layers": 1}),
        ("gemma4_tiny", {"use_bidirectional_attention": "all"}),
        ("gemma4_tiny", {"hidden_activation": "gelu"}),
        ("gemma4_tiny", {"per_layer_config": {"1": {"sliding_window": 3}}}),
        ("nemotron_h_tiny", {"time_step_limit": [0.001, 0.1]}),
        ("nemotron_h_tiny", {"mlp_hidden_act": "silu"}),
        ("nemotron_h_tiny", {"sliding_window": 8}),
        ("nemotron_h_tiny", {"n_group": 3}),
        ("granitemoehybrid_tiny", {"position_embedding_type": "alibi"}),
        ("granitemoehybrid_tiny", {"mamba_d_head": 5}),
        ("lfm2_moe_tiny", {"conv_L_cache": 1}),
        ("glm4_moe_tiny", {"scoring_func": "softmax"}),
        ("deepseek_v2_tiny", {"norm_topk_prob": True}),
        ("deepseek_v3_tiny", {"moe_layer_freq": 2}),
        ("minimax_m2_tiny", {"attn_type_list": [0, 1]}),
        ("ernie4_5_moe_tiny", {"use_bias": True}),
    ],
)
def test_a_setting_that_would_change_the_maths_is_refused_by_name(case, changes):
    with pytest.raises(ModelError, match=next(iter(changes))):
        read(cases.CONFIGS[case]["model_type"], cases.CONFIGS[case] | changes)


def test_yarn_s_optional_numbers():
    def rotary(**changes):
        rope = YARN | {"original_max_position_embeddings": 64} | changes
        return dataclasses.asdict(
            attention_of(read("mixtral", {"rope_scaling": rope, "max_position_embeddings": 256})).rotary
        )

    for same in ({"factor": None}, {"beta_fast": 0, "beta_slow": None}, {"mscale": 0.7}, {"truncate": True}):
        np.testing.assert_equal(rotary(**same), rotary())
    np.testing.assert_equal(rotary(truncate=None), rotary(truncate=False))
    growth = 0.1 * np.log(4)
    assert rotary(mscale=2, mscale_all_dim=0.5)["amplitude"] == pytest.approx((1 + 2 * growth) / (1 + growth / 2))


def test_a_default_number_of_kv_heads_counts_only_where_it_divides_the_heads():
    found = {heads: attention_of(read("mixtral", {"num_attention_heads": heads})).kv_heads for heads in (2, 8, 32)}
    assert found == {2: 2, 8: 8, 32: 8}
