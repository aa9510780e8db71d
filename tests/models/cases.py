"""Two configurations of each family, for `saved`.

A `_tiny` one has the optional parts, and the config.json that transformers writes. A `_real` one has the published
model's heads, expert count and config.json layout, and any tensors of it that are to be skipped.
"""

from .tiny import STOP, VOCAB

_SMALL = dict(vocab_size=VOCAB, hidden_size=128, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
_SMALL |= dict(intermediate_size=96, max_position_embeddings=256, bos_token_id=257, eos_token_id=STOP, pad_token_id=0)
_MOE = _SMALL | dict(moe_intermediate_size=32, num_experts_per_tok=2)
_YARN = dict(type="yarn", factor=4, original_max_position_embeddings=64, beta_fast=32, beta_slow=1)

# fmt: off
_DELTA = _MOE | dict(
    head_dim=64, linear_key_head_dim=32, linear_value_head_dim=16, linear_num_key_heads=2, linear_num_value_heads=6,
    linear_conv_kernel_dim=3, shared_expert_intermediate_size=64, num_experts=6, full_attention_interval=2,
    num_hidden_layers=3, attention_bias=True, rms_norm_eps=1e-3,
)
_REAL_DELTA = _MOE | dict(
    head_dim=256, num_attention_heads=8, num_key_value_heads=1, linear_key_head_dim=128, linear_value_head_dim=128,
    linear_num_key_heads=2, linear_num_value_heads=4, linear_conv_kernel_dim=4, shared_expert_intermediate_size=32,
    full_attention_interval=2, mlp_only_layers=[], hidden_act="silu", rms_norm_eps=1e-6,
)
_GEMMA = _SMALL | dict(
    layer_types=["sliding_attention", "full_attention"], hidden_size_per_layer_input=0, enable_moe_block=True,
    moe_intermediate_size=32,
)
_NEMOTRON = {key: value for key, value in _MOE.items() if key != "num_hidden_layers"} | dict(
    moe_shared_expert_intermediate_size=64, routed_scaling_factor=2.5,
)
_GRANITE = _SMALL | dict(
    layer_types=["mamba", "attention"], intermediate_size=32, shared_intermediate_size=64, mamba_expand=2,
    attention_multiplier=0.0625, embedding_multiplier=12, residual_multiplier=0.22, logits_scaling=6,
)
_LFM = _MOE | dict(layer_types=["conv", "full_attention", "conv"], num_hidden_layers=3, num_dense_layers=1)
_LATENT = _MOE | dict(
    num_key_value_heads=4, kv_lora_rank=32, q_lora_rank=64, qk_rope_head_dim=32, qk_nope_head_dim=16, v_head_dim=24,
    n_routed_experts=8,
)
_REAL_LATENT = _MOE | dict(
    num_key_value_heads=4, kv_lora_rank=512, qk_rope_head_dim=64, qk_nope_head_dim=128, v_head_dim=128,
    first_k_dense_replace=1, rope_theta=10000, attention_bias=False,
)
_NOAUX = dict(topk_method="noaux_tc", norm_topk_prob=True, n_shared_experts=1, num_nextn_predict_layers=1)

CONFIGS = {
    "llama_tiny": _SMALL | dict(model_type="llama", attention_bias=True, mlp_bias=True, head_dim=48),
    "llama_real": _SMALL | dict(
        model_type="llama", head_dim=64, tie_word_embeddings=True, rope_theta=500000.0, pretraining_tp=1,
        rope_scaling=dict(
            rope_type="llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0,
            original_max_position_embeddings=128,
        ),
    ),
    "qwen3_tiny": _SMALL | dict(
        model_type="qwen3", head_dim=32, attention_bias=True, use_sliding_window=True, sliding_window=9,
        max_window_layers=1,
    ),
    "qwen3_real": _SMALL | dict(
        model_type="qwen3", head_dim=128, tie_word_embeddings=True, rope_theta=1000000, rope_scaling=None,
        sliding_window=None, use_sliding_window=False, max_window_layers=2,
    ),
    "qwen3_moe_tiny": _MOE | dict(model_type="qwen3_moe", num_experts=6, mlp_only_layers=[0]),
    "qwen3_moe_real": _MOE | dict(
        model_type="qwen3_moe", head_dim=128, num_attention_heads=8, num_key_value_heads=1, num_experts=128,
        num_experts_per_tok=8, norm_topk_prob=True, rope_theta=1000000.0, decoder_sparse_step=1, mlp_only_layers=[],
    ),
    "qwen3_5_moe_tiny": _DELTA | dict(model_type="qwen3_5_moe_text"),
    "qwen3_5_moe_real": dict(
        model_type="qwen3_5_moe", tie_word_embeddings=False,
        text_config=_REAL_DELTA | dict(
            model_type="qwen3_5_moe_text", layer_types=["linear_attention", "full_attention"], num_experts=256,
            num_experts_per_tok=8, attn_output_gate=True, mtp_num_hidden_layers=1,
            rope_parameters=dict(
                rope_type="default", rope_theta=10000000, partial_rotary_factor=0.25, mrope_interleaved=True,
                mrope_section=[11, 11, 10],
            ),
        ),
        vision_config=dict(
            depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=128, patch_size=2,
            num_position_embeddings=16,
        ),
    ),
    "qwen3_next_tiny": _DELTA | dict(model_type="qwen3_next", norm_topk_prob=False, mlp_only_layers=[1]),
    "qwen3_next_real": _REAL_DELTA | dict(
        model_type="qwen3_next", num_experts=512, num_experts_per_tok=10, norm_topk_prob=True, rope_scaling=None,
        partial_rotary_factor=0.25, rope_theta=10000000, use_sliding_window=False, mlp_only_layers=[0],
    ),
    "gemma4_tiny": _GEMMA | dict(
        model_type="gemma4_text", head_dim=32, global_head_dim=128, sliding_window=9, num_experts=6, top_k_experts=2,
        attention_bias=True, rms_norm_eps=1e-3,
    ),
    "gemma4_dense_tiny": _GEMMA | dict(
        model_type="gemma4_text", head_dim=32, global_head_dim=48, sliding_window=9, enable_moe_block=False,
        attention_k_eq_v=True, num_global_key_value_heads=1, tie_word_embeddings=False,
    ),
    "gemma4_real": dict(
        model_type="gemma4", tie_word_embeddings=True, audio_config=None, eos_token_id=[STOP, 106],
        text_config=_GEMMA | dict(
            model_type="gemma4_text", num_attention_heads=8, num_key_value_heads=4, head_dim=256, global_head_dim=512,
            num_global_key_value_heads=1, attention_k_eq_v=True, sliding_window=32, num_experts=128, top_k_experts=8,
            final_logit_softcapping=30.0, use_bidirectional_attention="vision", num_kv_shared_layers=0,
            hidden_activation="gelu_pytorch_tanh",
            rope_parameters=dict(
                full_attention=dict(rope_type="proportional", partial_rotary_factor=0.25, rope_theta=1000000.0),
                sliding_attention=dict(rope_type="default", rope_theta=10000.0),
            ),
        ),
        vision_config=dict(
            num_hidden_layers=1, hidden_size=32, intermediate_size=32, num_attention_heads=2, num_key_value_heads=2,
            head_dim=16, patch_size=2, position_embedding_size=16,
        ),
    ),
    "nemotron_h_tiny": _NEMOTRON | dict(
        model_type="nemotron_h", hybrid_override_pattern="M-*EM", head_dim=32, mamba_num_heads=6, mamba_head_dim=32,
        n_groups=2, ssm_state_size=16, conv_kernel=3, use_bias=True, mlp_bias=True, moe_latent_size=64,
        n_routed_experts=8, n_group=2, topk_group=1, layer_norm_epsilon=1e-3,
    ),
    "nemotron_h_real": _NEMOTRON | dict(
        model_type="nemotron_h", hybrid_override_pattern="ME*E", num_hidden_layers=4, head_dim=128,
        num_attention_heads=16, num_key_value_heads=1, mamba_num_heads=16, mamba_head_dim=64, n_groups=2,
        ssm_state_size=128, conv_kernel=4, expand=2, n_routed_experts=128, num_experts_per_tok=6, n_shared_experts=1,
        n_group=1, topk_group=1, norm_topk_prob=True, mlp_hidden_act="relu2", mamba_hidden_act="silu", rope_theta=10000,
        partial_rotary_factor=1.0, sliding_window=None, time_step_min=0.001, use_conv_bias=True,
    ),
    "granitemoehybrid_tiny": _GRANITE | dict(
        model_type="granitemoehybrid", mamba_n_heads=8, mamba_n_groups=2, mamba_d_state=16, mamba_proj_bias=True,
        mamba_conv_bias=False, attention_bias=True, position_embedding_type="rope", num_local_experts=0,
    ),
    "granitemoehybrid_real": _GRANITE | dict(
        model_type="granitemoehybrid", hidden_size=384, num_attention_heads=3, num_key_value_heads=1, mamba_n_heads=12,
        mamba_d_head=64, mamba_n_groups=1, mamba_d_state=128, position_embedding_type="nope", num_local_experts=64,
        num_experts_per_tok=6, tie_word_embeddings=True, rope_theta=10000, rope_scaling=None, rms_norm_eps=1e-5,
    ),
    "lfm2_moe_tiny": _LFM | dict(
        model_type="lfm2_moe", num_experts=6, conv_bias=True, conv_L_cache=4, use_expert_bias=False,
        norm_topk_prob=False, routed_scaling_factor=1.5, tie_word_embeddings=False,
    ),
    "lfm2_moe_real": _LFM | dict(
        model_type="lfm2_moe", hidden_size=256, num_key_value_heads=1, num_experts=32, num_experts_per_tok=4,
        conv_L_cache=3, use_expert_bias=True, norm_topk_prob=True, rope_theta=1000000.0, norm_eps=1e-5,
    ),
    "glm4_moe_tiny": _MOE | dict(
        model_type="glm4_moe", n_routed_experts=8, n_group=4, topk_group=2, use_qk_norm=True, norm_topk_prob=False,
        n_shared_experts=2, routed_scaling_factor=2.5,
    ),
    "glm4_moe_real": _MOE | _NOAUX | dict(
        model_type="glm4_moe", head_dim=128, num_attention_heads=12, num_key_value_heads=1, attention_bias=True,
        partial_rotary_factor=0.5, rope_theta=1000000, rope_scaling=None, n_routed_experts=128, num_experts_per_tok=8,
    ),
    "glm4_moe_lite_tiny": _LATENT | dict(
        model_type="glm4_moe_lite", mlp_layer_types=["sparse", "dense"], rope_interleave=False, attention_bias=True,
        rms_norm_eps=1e-2,
    ),
    "glm4_moe_lite_real": _REAL_LATENT | _NOAUX | dict(
        model_type="glm4_moe_lite", num_attention_heads=20, num_key_value_heads=20, q_lora_rank=96,
        qk_nope_head_dim=192, v_head_dim=256, n_routed_experts=64, num_experts_per_tok=4, routed_scaling_factor=1.8,
        partial_rotary_factor=1.0, rope_scaling=None,
    ),
    "deepseek_v2_tiny": _LATENT | dict(
        model_type="deepseek_v2", topk_method="group_limited_greedy", n_group=4, topk_group=2, num_experts_per_tok=3,
        routed_scaling_factor=4.0, mlp_bias=True,
    ),
    "deepseek_v2_real": _REAL_LATENT | dict(
        model_type="deepseek_v2", q_lora_rank=None, n_routed_experts=64, num_experts_per_tok=6, n_shared_experts=2,
        n_group=1, topk_group=1, topk_method="greedy", scoring_func="softmax", norm_topk_prob=False, moe_layer_freq=1,
        rope_scaling=_YARN | dict(mscale=0.707, mscale_all_dim=0.707),
    ),
    "deepseek_v3_tiny": _LATENT | dict(
        model_type="deepseek_v3", q_lora_rank=None, first_k_dense_replace=0, n_group=2, topk_group=1,
    ),
    "deepseek_v3_real": _REAL_LATENT | _NOAUX | dict(
        model_type="deepseek_v3", q_lora_rank=96, n_routed_experts=256, num_experts_per_tok=8, n_group=8, topk_group=4,
        scoring_func="sigmoid", routed_scaling_factor=2.5, rope_scaling=_YARN | dict(mscale=1.0, mscale_all_dim=1.0),
    ),
    "minimax_m2_tiny": _SMALL | dict(model_type="minimax_m2", head_dim=32, num_local_experts=6, num_experts_per_tok=2),
    "minimax_m2_real": _SMALL | dict(
        model_type="minimax_m2", num_hidden_layers=1, head_dim=128, num_attention_heads=6, num_key_value_heads=1,
        rotary_dim=64, rope_theta=5000000, intermediate_size=32, num_local_experts=256, num_experts_per_tok=8,
        attn_type_list=[1], use_qk_norm=True, qk_norm_type="per_layer", scoring_func="sigmoid", use_routing_bias=True,
        shared_intermediate_size=0, sliding_window=None,
    ),
    "qwen2_moe_tiny": _MOE | dict(
        model_type="qwen2_moe", num_experts=6, shared_expert_intermediate_size=96, norm_topk_prob=True, qkv_bias=False,
        decoder_sparse_step=2, use_sliding_window=True, sliding_window=9,
    ),
    "qwen2_moe_real": _MOE | dict(
        model_type="qwen2_moe", hidden_size=256, num_attention_heads=2, num_experts=60, num_experts_per_tok=4,
        shared_expert_intermediate_size=128, norm_topk_prob=False, rope_theta=1000000.0, sliding_window=32768,
        use_sliding_window=False, max_window_layers=21,
    ),
    "ernie4_5_moe_tiny": _SMALL | dict(
        model_type="ernie4_5_moe", moe_intermediate_size=32, moe_num_experts=6, moe_k=2, moe_num_shared_experts=0,
        moe_layer_start_index=0, moe_layer_end_index=0, tie_word_embeddings=False,
    ),
    "ernie4_5_moe_real": _SMALL | dict(
        model_type="ernie4_5_moe", hidden_size=640, num_attention_heads=5, num_key_value_heads=1, rope_theta=500000.0,
        moe_intermediate_size=32, moe_num_experts=64, moe_k=6, moe_num_shared_experts=2, moe_layer_start_index=1,
        moe_layer_end_index=1, moe_layer_interval=1, num_nextn_predict_layers=1, use_bias=False,
    ),
}
# fmt: on

_EXTRA_LAYER = ["model.layers.2.enorm.weight", "model.layers.2.self_attn.o_proj.weight"]
# For multi-token prediction. transformers does not save them.
SKIPPED = {
    "qwen3_5_moe_real": ["mtp.fc.weight"],
    "qwen3_next_real": ["mtp.layers.0.mlp.gate.weight"],
    "nemotron_h_real": ["mtp.layers.0.enorm.weight"],
    "ernie4_5_moe_real": ["model.mtp_block.0.input_layernorm.weight", "model.mtp_emb_norm.0.weight"],
    **dict.fromkeys(("glm4_moe_real", "glm4_moe_lite_real", "deepseek_v3_real"), _EXTRA_LAYER),
}
# Their experts are saved as transformers holds them, which is how Qwen3.5's are published.
STACKED = ("qwen3_5_moe_real", "nemotron_h_tiny", "ernie4_5_moe_tiny", "minimax_m2_tiny", "lfm2_moe_tiny")
