"""Gemma 3: Gemma 2 with no caps, norms on queries and keys, and a rope for the windowed blocks."""

from dataclasses import dataclass, replace

from lowering.model.spec import TwoRopeSpec
from lowering.readers.families import gemma2, llama, qwen3
from lowering.readers.family import Family
from lowering.readers.gguf.draft import GgufDraft
from lowering.readers.gguf.windows import PATTERN
from lowering.rope import LinearScaling

_STRETCHED_WIDTHS = (2560, 3840, 5376)
"""Those of the 4B, the 12B and the 27B, whose rope is slowed by 8."""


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


def _mend_ollamas_keys(draft: GgufDraft) -> None:
    """Its converter has names of its own for the thetas, and drops linear scaling."""
    if not (draft.has("rope.local.freq_base") or draft.has("vision.block_count")):
        return
    # The version that wrote this key also made up a cap for a model that has none.
    if draft.has("rope.global.freq_base") and draft.values.get("logit_cap") == 30:
        del draft.values["logit_cap"]
    for field, name in (("rope_theta", "global"), ("window_rope_theta", "local")):
        if draft.has(name := f"rope.{name}.freq_base"):
            draft.take(field, draft.key(name))
    if draft.size("model_width") in _STRETCHED_WIDTHS:
        draft.set("rope_scaling", LinearScaling(8.0), "Gemma 3's rope scaling")


GGUF = replace(
    gemma2.GGUF,
    architecture="gemma3",
    keys={"window_rope_theta": "rope.freq_base_swa", "logit_cap": "final_logit_softcapping"},
    defaults={PATTERN: 6, "rope.freq_base": 1e6, "attention.layer_norm_rms_epsilon": 1e-6},
    always=("query_key_norm",),
    multimodal=True,
    tensors=gemma2.GGUF.tensors | qwen3.GGUF_HEAD_NORMS,
    prepare=_mend_ollamas_keys,
)

FAMILY = Family(name="gemma3", spec=Gemma3Spec, hugging_face=HUGGING_FACE, gguf=GGUF)
