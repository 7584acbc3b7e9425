"""Dense Granite: Llama with multipliers on the embedding, scores, branches and logits."""

from dataclasses import dataclass, replace

from lowering.model.parts.attention import Attention
from lowering.model.parts.block import Block
from lowering.model.parts.ends import Embedding, Head
from lowering.model.spec import BaseSpec, Multiplier
from lowering.readers.families import llama
from lowering.readers.family import Family


@dataclass(frozen=True, kw_only=True)
class GraniteSpec(BaseSpec):
    architecture: str = "granite"
    embedding_multiplier: Multiplier = 1.0
    attention_multiplier: Multiplier = 1.0
    """It takes the place of one over the root of the head width."""
    residual_multiplier: Multiplier = 1.0
    logit_divisor: Multiplier = 1.0

    def embedding(self) -> Embedding:
        return replace(super().embedding(), multiplier=self.embedding_multiplier)

    def attention(self, block: int) -> Attention:
        return replace(super().attention(block), scale=self.attention_multiplier)

    def block(self, number: int) -> Block:
        return replace(super().block(number), residual_multiplier=self.residual_multiplier)

    def head(self) -> Head:
        return replace(super().head(), multiplier=1 / self.logit_divisor)


GGUF = replace(
    llama.GGUF,
    architecture="granite",
    keys={
        "embedding_multiplier": "embedding_scale",
        "attention_multiplier": "attention.scale",
        "residual_multiplier": "residual_scale",
        "logit_divisor": "logit_scale",
    },
    windows="unknown",
    # Without it, transformers multiplies by 1 and llama.cpp by one over the root of the head width.
    prepare=lambda draft: draft.require("attention.scale"),
)

FAMILY = Family(
    name="granite",
    spec=GraniteSpec,
    hugging_face=replace(
        llama.HUGGING_FACE,
        model_types=("granite",),
        classes=("GraniteForCausalLM",),
        keys={
            **llama.HUGGING_FACE.keys,
            "embedding_multiplier": "embedding_multiplier",
            "attention_multiplier": "attention_multiplier",
            "residual_multiplier": "residual_multiplier",
            "logit_divisor": "logits_scaling",
        },
        ignored=(),
    ),
    gguf=GGUF,
)
