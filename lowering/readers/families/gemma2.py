"""Gemma 2: GELU, norms on both sides of each branch, a scaled embedding, and soft caps."""

from dataclasses import dataclass, replace

from lowering.model.parts.attention import Attention
from lowering.model.parts.block import Block
from lowering.model.parts.ends import Embedding, Head
from lowering.model.parts.feed_forward import GatedFeedForward
from lowering.model.spec import BaseSpec, Multiplier
from lowering.readers.families import llama
from lowering.readers.family import Family, Gguf, HuggingFace
from lowering.readers.gguf.draft import GgufDraft
from lowering.readers.gguf.windows import PATTERN, WINDOW
from lowering.weights.lazy import FLOAT32, Weight

# The model's width, its heads and their width, in Gemma 2 27B and Gemma 3 27B.
_SIZES_OF_27B = ((4608, 32, 128), (5376, 32, 128))


@dataclass(frozen=True, kw_only=True)
class Gemma2Spec(BaseSpec):
    architecture: str = "gemma2"
    score_divisor_squared: Multiplier = 256.0
    """Scores are divided by its root, and not by the head width's."""
    score_cap: Multiplier | None = None
    logit_cap: Multiplier | None = None

    def embedding(self) -> Embedding:
        return replace(super().embedding(), multiplier=self.model_width**0.5)

    def attention(self, block: int) -> Attention:
        scale = self.score_divisor_squared**-0.5
        return replace(super().attention(block), scale=scale, cap=self.score_cap)

    def feed_forward(self, block: int) -> GatedFeedForward:
        return replace(super().feed_forward(block), gelu=True)

    def block(self, number: int) -> Block:
        return self.with_result_norms(super().block(number))

    def head(self) -> Head:
        return replace(super().head(), cap=self.logit_cap)


def _add_one_to_scales(spec: BaseSpec, name: str, weight: Weight) -> Weight:
    """Gemma's norms multiply by 1 + their weight."""
    if not name.endswith(".scale"):
        return weight
    return weight.widened().mapped(lambda values: values + 1, FLOAT32)


HUGGING_FACE = HuggingFace(
    model_types=("gemma2",),
    classes=("Gemma2ForCausalLM",),
    defaults={
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "hidden_size": 2304,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "num_hidden_layers": 26,
        "intermediate_size": 9216,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": True,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    keys={
        **llama.ATTENTION_BIAS,
        "score_divisor_squared": "query_pre_attn_scalar",
        "score_cap": "attn_logit_softcapping",
        "logit_cap": "final_logit_softcapping",
    },
    windows="by_default",
    full_attention_period=2,
    tensors=llama.HUGGING_FACE.tensors
    | {
        "blocks.N.attention_result_norm": "model.layers.N.post_attention_layernorm",
        "blocks.N.feed_forward_norm": "model.layers.N.pre_feedforward_layernorm",
        "blocks.N.feed_forward_result_norm": "model.layers.N.post_feedforward_layernorm",
    },
    convert=_add_one_to_scales,
    unsupported={
        "an activation other than tanh GELU": {"hidden_activation": ("gelu_pytorch_tanh",)}
    },
    ignored=("hidden_act", "sliding_window_size"),
)


def _infer_score_divisor(draft: GgufDraft) -> None:
    """No GGUF file has it. It is the head width, but in the 27B the model's width for each head."""
    width, heads = draft.size("model_width"), draft.size("query_head_count")
    if not (width and heads and (head_width := draft.head_width())):
        return
    if (width, heads, head_width) in _SIZES_OF_27B or width == heads * head_width:
        draft.values["score_divisor_squared"] = width / heads
    elif head_width != 256:
        draft.refuse(
            f"{draft.show(draft.key('attention.key_length'))} is that of no released Gemma of this "
            "width, and the file lacks query_pre_attn_scalar; export the model's safetensors"
        )


# The converters have added 1 to the norms' weights.
GGUF = Gguf(
    architecture="gemma2",
    keys={"score_cap": "attn_logit_softcapping", "logit_cap": "final_logit_softcapping"},
    defaults={
        WINDOW: 4096,
        PATTERN: 2,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    windows="by_pattern",
    activations=("gelu_pytorch_tanh",),
    tensors=llama.GGUF.tensors
    | {
        "blocks.N.attention_result_norm": "blk.N.post_attention_norm",
        "blocks.N.feed_forward_result_norm": "blk.N.post_ffw_norm",
    },
    finish=_infer_score_divisor,
)

FAMILY = Family(name="gemma2", spec=Gemma2Spec, hugging_face=HUGGING_FACE, gguf=GGUF)
