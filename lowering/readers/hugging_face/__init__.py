"""The Hugging Face format: config.json and model.safetensors, as transformers reads them."""

from lowering.model.spec import Spec
from lowering.readers.checkpoint_format import CheckpointFormat, renamer
from lowering.readers.hugging_face.config import read_config
from lowering.readers.hugging_face.families import COMMON_KEYS

_MODULES = {
    "token_embedding": "model.embed_tokens",
    "blocks.N.attention_norm": "model.layers.N.input_layernorm",
    "blocks.N.attention.query": "model.layers.N.self_attn.q_proj",
    "blocks.N.attention.key": "model.layers.N.self_attn.k_proj",
    "blocks.N.attention.value": "model.layers.N.self_attn.v_proj",
    "blocks.N.attention.output": "model.layers.N.self_attn.o_proj",
    "blocks.N.attention.query_norm": "model.layers.N.self_attn.q_norm",
    "blocks.N.attention.key_norm": "model.layers.N.self_attn.k_norm",
    "blocks.N.loop_gate": "model.gate_projections.N",
    "blocks.N.feed_forward_norm": "model.layers.N.post_attention_layernorm",
    "blocks.N.feed_forward.gate": "model.layers.N.mlp.gate_proj",
    "blocks.N.feed_forward.up": "model.layers.N.mlp.up_proj",
    "blocks.N.feed_forward.down": "model.layers.N.mlp.down_proj",
    "final_norm": "model.norm",
    "language_model_head": "lm_head",
}


def _spellings(stored_name: str) -> list[str]:
    """transformers adds or removes the decoder's prefix, so it loads a decoder saved alone."""
    return [stored_name, stored_name.removeprefix("model."), f"model.{stored_name}"]


def _is_harmless(spec: Spec, stored_name: str) -> bool:
    if stored_name.removeprefix("model.").startswith("gate_projections."):
        return spec.architecture == "iquestloopcoder" and spec.loop_count == 1
    return f".{stored_name}".endswith(".rotary_emb.inv_freq")


HUGGING_FACE = CheckpointFormat(
    config_file="config.json",
    weights_file="model.safetensors",
    typical_keys={"model_type", "architectures", "rope_theta", *COMMON_KEYS.values()},
    read_config=read_config,
    stored_name=renamer(_MODULES),
    spellings=_spellings,
    is_harmless=_is_harmless,
)
