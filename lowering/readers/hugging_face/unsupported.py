"""Settings that change the result in a way that we do not compute."""

import reprlib
from collections.abc import Iterator

from lowering.readers.family import Features
from lowering.text.files import Document

_FEATURES: Features = {
    "an activation other than SiLU": {
        "hidden_act": ("silu", "swish"),
        "hidden_activation": ("silu", "swish"),
    },
    "the first spelling of compressed-tensors": {"compression_config": ({},)},
    "a checkpoint quantized by MLX": {"quantization": ({},)},
    "a mixture of experts": {
        "num_local_experts": (0,),
        "num_experts": (0,),
        "n_routed_experts": (0,),
        "num_experts_per_tok": (0,),
    },
    "latent attention": {"kv_lora_rank": ()},
    "clipping of queries, keys and values": {"clip_qkv": ()},
    "a soft cap": {"attn_logit_softcapping": (), "final_logit_softcapping": ()},
    "another scale for attention": {"query_pre_attn_scalar": (), "attention_multiplier": ()},
    "a scale on embeddings, residuals or logits": {
        "embedding_multiplier": (1,),
        "residual_multiplier": (1,),
        "logits_scaling": (1,),
        "logit_scale": (1,),
        "scale_emb": (1,),
        "scale_depth": (),
    },
    "rotating only part of a head": {"partial_rotary_factor": (1,), "rotary_pct": (1,)},
    "rotating neighbouring channels": {"rope_interleaved": (False,), "rope_traditional": (False,)},
    "another way to encode positions": {
        "alibi": (False,),
        "use_mrope": (False,),
        "no_rope_layers": ([],),
        "position_embedding_type": ("rope", "rotary"),
    },
    "attention to later tokens": {"is_causal": (True,), "use_bidirectional_attention": (False,)},
    "chunked attention": {"attention_chunk_size": (), "dual_chunk_attention_config": ()},
    "a window pattern other than layer_types": {
        "sliding_window_pattern": (),
        "interleaved_sliding_window": (),
    },
    "a config for each layer": {"per_layer_config": ({},)},
    "an encoder": {"is_encoder_decoder": (False,), "vision_config": (), "audio_config": ()},
    "code from the checkpoint": {"model_file": ()},
    "another name for the weights file": {"transformers_weights": ()},
}


def unsupported_settings(document: Document, more: Features) -> Iterator[str]:
    """Name the features that are on, of those above and of a family's own."""
    for key, (feature, neutral) in judged_keys(more).items():
        if (value := document.get(key)) is not None and value not in neutral:
            yield f"{key} ({_brief(value)}): {feature} is not supported"


def judged_keys(more: Features) -> dict[str, tuple[str, tuple[object, ...]]]:
    """Give each key's feature and its neutral values. A family's own word goes first."""
    features = *_FEATURES.items(), *more.items()
    return {key: (feature, off) for feature, keys in features for key, off in keys.items()}


def _brief(value: object) -> str:
    # Of a quantizer's many settings, its name is the one that people know.
    return reprlib.repr(value.get("quant_method", value) if isinstance(value, dict) else value)
