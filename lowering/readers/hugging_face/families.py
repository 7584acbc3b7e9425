"""The families that we compute, by `model_type`. A new family is a new entry."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lowering.model.spec import Architecture

COMMON_KEYS = {
    "vocabulary_size": "vocab_size",
    "maximum_context": "max_position_embeddings",
    "model_width": "hidden_size",
    "query_head_count": "num_attention_heads",
    "key_value_head_count": "num_key_value_heads",
    "head_width": "head_dim",
    "block_count": "num_hidden_layers",
    "feed_forward_width": "intermediate_size",
    "rms_norm_epsilon": "rms_norm_eps",
    "tied_embeddings": "tie_word_embeddings",
}


@dataclass(frozen=True, kw_only=True)
class Family:
    architecture: Architecture
    classes: tuple[str, ...]
    """What `architectures` may name."""
    defaults: Mapping[str, Any]
    """What the family's config class gives an absent key."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """The key for each of the Spec's fields, beyond the common ones."""
    always: tuple[str, ...] = ()
    """The Spec's flags that the family's code turns on, whatever the config says."""
    windows: Literal["never", "by_default", "on_request"] = "never"
    """A request is `use_sliding_window`, and applies from block `max_window_layers` on."""
    ships_code: bool = False
    """Whether transformers lacks the family, so that its checkpoints need an `auto_map`."""


_ATTENTION_BIAS = {
    "query_key_value_bias": "attention_bias",
    "attention_output_bias": "attention_bias",
}

_LLAMA = Family(
    architecture="llama",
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
    keys={**_ATTENTION_BIAS, "feed_forward_bias": "mlp_bias"},
)

_MISTRAL = Family(
    architecture="mistral",
    classes=("MistralForCausalLM", "MinistralForCausalLM"),
    defaults={
        **_LLAMA.defaults,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "intermediate_size": 14336,
        "sliding_window": 4096,
    },
    windows="by_default",
)

_QWEN2 = Family(
    architecture="qwen2",
    classes=("Qwen2ForCausalLM",),
    defaults={
        **_LLAMA.defaults,
        "vocab_size": 151936,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "intermediate_size": 22016,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    always=("query_key_value_bias",),
    windows="on_request",
)

_QWEN3 = Family(
    architecture="qwen3",
    classes=("Qwen3ForCausalLM",),
    defaults={**_QWEN2.defaults, "head_dim": 128},
    keys=_ATTENTION_BIAS,
    always=("query_key_norm",),
    windows="on_request",
)

_IQUEST = Family(
    architecture="iquestcoder",
    classes=("IQuestCoderForCausalLM",),
    defaults={
        "vocab_size": 76800,
        "max_position_embeddings": 16384,
        "hidden_size": 5120,
        "num_attention_heads": 40,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "num_hidden_layers": 80,
        "intermediate_size": 27648,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "use_sliding_window": False,
    },
    keys=_LLAMA.keys,
    ships_code=True,
)

_IQUEST_LOOP = replace(
    _IQUEST,
    architecture="iquestloopcoder",
    classes=("IQuestLoopCoderForCausalLM",),
    defaults={
        **_IQUEST.defaults,
        "max_position_embeddings": 8192,
        "loop_num": 2,
        "loop_window_size": 64,
    },
    keys={**_IQUEST.keys, "loop_count": "loop_num", "loop_window": "loop_window_size"},
)

FAMILIES = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "qwen2": _QWEN2,
    "qwen3": _QWEN3,
    "iquestcoder": _IQUEST,
    "iquestloopcoder": _IQUEST_LOOP,
}
