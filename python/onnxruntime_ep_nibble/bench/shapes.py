"""The sizes of well-known models, as their config.json gives them. A key that is left out has the family's default."""

from typing import Any

# fmt: off
SHAPES: dict[str, dict[str, Any]] = {
    "granite-1b": dict(
        model_type="granitemoe", hidden_size=1024, intermediate_size=512, num_hidden_layers=24, num_attention_heads=16,
        num_key_value_heads=8, num_local_experts=32, num_experts_per_tok=8, vocab_size=49155, tie_word_embeddings=True,
        attention_multiplier=1 / 64, embedding_multiplier=12, residual_multiplier=0.22, logits_scaling=6,
        max_position_embeddings=131072,
    ),
    "gpt-oss-20b": dict(model_type="gpt_oss", num_hidden_layers=24, num_local_experts=32),
    "gpt-oss-120b": dict(model_type="gpt_oss"),
    "qwen3.5-35b-a3b": dict(model_type="qwen3_5_moe_text", max_position_embeddings=262144, rope_theta=1e7),
    "gemma-4-26b-a4b": dict(
        model_type="gemma4_text", hidden_size=2816, intermediate_size=2112, num_attention_heads=16,
        num_key_value_heads=8, num_global_key_value_heads=2, attention_k_eq_v=True, sliding_window=1024,
        enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704,
        hidden_size_per_layer_input=0, final_logit_softcapping=30, max_position_embeddings=262144,
    ),
    "nemotron-3-nano": dict(
        model_type="nemotron_h", hybrid_override_pattern="MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        hidden_size=2688, num_key_value_heads=2, mamba_num_heads=64, n_routed_experts=128, num_experts_per_tok=6,
        moe_intermediate_size=1856, moe_shared_expert_intermediate_size=3712, routed_scaling_factor=2.5,
        max_position_embeddings=262144,
    ),
    "glm-4.7-flash": dict(model_type="glm4_moe_lite", rope_theta=1e6),
    "qwen3-30b-a3b": dict(
        model_type="qwen3_moe", num_hidden_layers=48, head_dim=128, norm_topk_prob=True, rope_theta=1e6,
        max_position_embeddings=40960,
    ),
}
# Over any of them, it keeps the kinds of layer and the heads' sizes.
TINY: dict[str, Any] = dict(
    num_hidden_layers=2, hybrid_override_pattern="ME*", full_attention_interval=2, hidden_size=64, vocab_size=136,
    intermediate_size=64, moe_intermediate_size=64, shared_expert_intermediate_size=64,
    moe_shared_expert_intermediate_size=64, num_attention_heads=2, num_key_value_heads=1, num_global_key_value_heads=1,
    linear_num_key_heads=1, linear_num_value_heads=2, mamba_num_heads=8, max_position_embeddings=512,
    rope_scaling={"rope_type": "default"},
)
