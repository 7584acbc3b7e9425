"""A tiny config of each family, with every feature on."""

SIZES = {
    "vocab_size": 20,
    "max_position_embeddings": 64,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "intermediate_size": 96,
    "pad_token_id": None,
}
_KINDS = ["sliding_attention", "full_attention"]
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_GEMMA = {"head_dim": 32, "sliding_window": 5, "query_pre_attn_scalar": 12}
SWITCH = 32

CONFIGS = {
    "gemma2": _GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
    "gemma3_text": _GEMMA
    | {
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 50.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": 2 * _KINDS,
        "head_dim": 16,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "sliding_window": 5,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 20,
        "final_logit_softcapping": 4.0,
    },
    "phi3": {
        "sliding_window": 9,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": SWITCH,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.0, 1.2, 1.4, 1.6, 1.8, 2.0],
            "long_factor": [1.5, 3.0, 5.0, 8.0, 12.0, 20.0],
        },
    },
    "granitemoehybrid": {
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "position_embedding_type": "rope",
        "shared_intermediate_size": 32,
        "embedding_multiplier": 12,
        "attention_multiplier": 0.125,
        "residual_multiplier": 0.6,
        "logits_scaling": 3.0,
    },
    "smollm3": {"no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": 5},
    "olmo2": {},
    "olmo3": {"layer_types": _KINDS, "sliding_window": 5, "rope_scaling": _YARN},
    "ministral3": {
        "head_dim": 16,
        "rope_parameters": _YARN | {"rope_theta": 1e4, "llama_4_scaling_beta": 0.8},
    },
    "dory": {
        "num_hidden_layers": 4,
        "layer_types": 2 * _KINDS,
        "n_input_layers": 1,
        "n_output_layers": 1,
        "head_dim": 16,
        "sliding_window": 5,
        "initializer_range": 0.4,
        "ngpt_alpha_init": 0.3,
    },
    "iquestpltcoder": {
        "head_dim": 16,
        "rope_theta": 1e4,
        "plt_num_loops": 2,
        "plt_window_size": [4, 0],
        "plt_normalize_per_loop": True,
        "plt_gate_use_hidden_states": True,
        "plt_emb_scale": 0.707,
        "plt_hidden_scale": 0.4,
    },
}


def config_of(family, **changes):
    return SIZES | {"model_type": family} | CONFIGS[family] | changes
