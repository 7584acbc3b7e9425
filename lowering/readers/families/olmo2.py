"""OLMo 2: norms after each branch and not before, and over all query heads and all key heads."""

from dataclasses import dataclass, replace

from lowering.model.parts.attention import Attention
from lowering.model.parts.block import Block
from lowering.model.spec import BaseSpec
from lowering.readers.families import gemma2, llama, qwen3
from lowering.readers.family import Family, Gguf, HuggingFace


@dataclass(frozen=True, kw_only=True)
class Olmo2Spec(BaseSpec):
    architecture: str = "olmo2"

    def attention(self, block: int) -> Attention:
        plain = super().attention(block)
        return self.with_query_key_norms(plain, plain.query_width, plain.key_width)

    def block(self, number: int) -> Block:
        block = self.with_result_norms(super().block(number))
        return replace(block, attention_norm=None, feed_forward_norm=None)


HUGGING_FACE = HuggingFace(
    model_types=("olmo2",),
    classes=("Olmo2ForCausalLM",),
    defaults={**llama.HUGGING_FACE.defaults, "vocab_size": 50304, "rms_norm_eps": 1e-5},
    keys=llama.ATTENTION_BIAS,
    tensors=llama.HUGGING_FACE.tensors
    | qwen3.HEAD_NORMS
    | {
        "blocks.N.attention_result_norm": "model.layers.N.post_attention_layernorm",
        "blocks.N.feed_forward_result_norm": "model.layers.N.post_feedforward_layernorm",
    },
    ignored=(),
)

GGUF = Gguf(architecture="olmo2", tensors=gemma2.GGUF.tensors | qwen3.GGUF_HEAD_NORMS)

FAMILY = Family(name="olmo2", spec=Olmo2Spec, hugging_face=HUGGING_FACE, gguf=GGUF)
