"""Phi-3 and Phi-4: Llama with joined matrices, LongRoPE, and perhaps only part of a head turned."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from lowering.model.parts.positions import Rope
from lowering.model.spec import BaseSpec
from lowering.readers.draft import Draft
from lowering.readers.families import llama
from lowering.readers.family import Family, HuggingFace


@dataclass(frozen=True, kw_only=True)
class Phi3Spec(BaseSpec):
    architecture: str = "phi3"
    turned_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """How much of each head the rope turns."""

    def rope(self, block: int) -> Rope:
        return Rope(self.width_per_head, self.rope_theta, self.rope_scaling, self.turned_share)

    def faults(self) -> Iterator[str]:
        if (turned := self.rope(0).turned) % 2 or not turned:
            yield f"{{turned_share}} turns {turned} channels, which are not some pairs"


def _name_long_rope(draft: Draft) -> None:
    """The first releases had other names for it."""
    for name in ("rope_scaling", "rope_parameters"):
        block = draft.get(name)
        if isinstance(block, dict) and block.get("rope_type", block.get("type")) in ("su", "yarn"):
            draft.document[name] = block | {"rope_type": "longrope"}


FAMILY = Family(
    name="phi3",
    spec=Phi3Spec,
    hugging_face=HuggingFace(
        model_types=("phi3",),
        classes=("Phi3ForCausalLM",),
        defaults={
            **llama.HUGGING_FACE.defaults,
            "vocab_size": 32064,
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "hidden_size": 3072,
            "intermediate_size": 8192,
            "rms_norm_eps": 1e-5,
        },
        keys={"turned_share": "partial_rotary_factor"},
        rope_keys={"partial_rotary_factor": "turned_share"},
        windows="by_default",
        ships_code=True,
        tensors=llama.HUGGING_FACE.tensors
        | {
            "blocks.N.attention.query": "model.layers.N.self_attn.qkv_proj",
            "blocks.N.attention.key": "model.layers.N.self_attn.qkv_proj",
            "blocks.N.attention.value": "model.layers.N.self_attn.qkv_proj",
            "blocks.N.feed_forward.gate": "model.layers.N.mlp.gate_up_proj",
            "blocks.N.feed_forward.up": "model.layers.N.mlp.gate_up_proj",
        },
        prepare=_name_long_rope,
        # Phi-4-mini has these two, which its code never reads.
        ignored=("full_attn_mod", "interpolate_factor"),
    ),
)
