"""Llama, the plain decoder. Most other families start from its defaults and tensor names."""

from lowering.readers.family import Family, Gguf, HuggingFace
from lowering.readers.tensor_map import TensorMap

ATTENTION_BIAS = {
    "query_key_value_bias": "attention_bias",
    "attention_output_bias": "attention_bias",
}

HUGGING_FACE = HuggingFace(
    model_types=("llama",),
    classes=("LlamaForCausalLM",),
    defaults={
        "vocab_size": 32000,
        "max_position_embeddings": 2048,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "num_hidden_layers": 32,
        "intermediate_size": 11008,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
    },
    keys={**ATTENTION_BIAS, "feed_forward_bias": "mlp_bias"},
    tensors=TensorMap(
        {
            "token_embedding": "model.embed_tokens",
            "blocks.N.attention_norm": "model.layers.N.input_layernorm",
            "blocks.N.attention.query": "model.layers.N.self_attn.q_proj",
            "blocks.N.attention.key": "model.layers.N.self_attn.k_proj",
            "blocks.N.attention.value": "model.layers.N.self_attn.v_proj",
            "blocks.N.attention.output": "model.layers.N.self_attn.o_proj",
            "blocks.N.feed_forward_norm": "model.layers.N.post_attention_layernorm",
            "blocks.N.feed_forward.gate": "model.layers.N.mlp.gate_proj",
            "blocks.N.feed_forward.up": "model.layers.N.mlp.up_proj",
            "blocks.N.feed_forward.down": "model.layers.N.mlp.down_proj",
            "final_norm": "model.norm",
            "language_model_head": "lm_head",
        }
    ),
)

GGUF = Gguf(
    architecture="llama",
    paired_rows=True,
    windows="every_block",
    tensors=TensorMap(
        {
            "token_embedding": "token_embd",
            "blocks.N.attention_norm": "blk.N.attn_norm",
            "blocks.N.attention.query": "blk.N.attn_q",
            "blocks.N.attention.key": "blk.N.attn_k",
            "blocks.N.attention.value": "blk.N.attn_v",
            "blocks.N.attention.output": "blk.N.attn_output",
            "blocks.N.feed_forward_norm": "blk.N.ffn_norm",
            "blocks.N.feed_forward.gate": "blk.N.ffn_gate",
            "blocks.N.feed_forward.up": "blk.N.ffn_up",
            "blocks.N.feed_forward.down": "blk.N.ffn_down",
            "final_norm": "output_norm",
            "language_model_head": "output",
        }
    ),
)

FAMILY = Family(name="llama", hugging_face=HUGGING_FACE, gguf=GGUF)
