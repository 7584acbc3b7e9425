"""Gemma 3: Gemma 2 with no caps, norms on queries and keys, and a rope for the windowed blocks."""

from dataclasses import dataclass, replace

from lowering.model.spec import TwoRopeSpec
from lowering.readers.families import gemma2, llama, qwen3
from lowering.readers.family import Family


@dataclass(frozen=True, kw_only=True)
class Gemma3Spec(TwoRopeSpec, gemma2.Gemma2Spec):
    architecture: str = "gemma3"


HUGGING_FACE = replace(
    gemma2.HUGGING_FACE,
    model_types=("gemma3_text",),
    classes=("Gemma3ForCausalLM", "Gemma3TextModel"),
    defaults={
        **gemma2.HUGGING_FACE.defaults,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "sliding_window_pattern": 6,
    },
    keys={**llama.ATTENTION_BIAS, "score_divisor_squared": "query_pre_attn_scalar"},
    always=("query_key_norm",),
    full_attention_period="sliding_window_pattern",
    window_theta="rope_local_base_freq",
    tensors=gemma2.HUGGING_FACE.tensors | qwen3.HEAD_NORMS,
    ignored=("hidden_act", "_sliding_window_pattern", "sliding_window_pattern"),
)

FAMILY = Family(name="gemma3", spec=Gemma3Spec, hugging_face=HUGGING_FACE)
