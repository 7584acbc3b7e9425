"""Ministral 3 and Devstral 2: Mistral with queries that grow with their position."""

from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field, PositiveInt

from lowering.model.parts.attention import Attention
from lowering.model.parts.positions import PositionGrowth
from lowering.model.spec import BaseSpec
from lowering.readers.families import mistral
from lowering.readers.family import Family


@dataclass(frozen=True, kw_only=True)
class Ministral3Spec(BaseSpec):
    architecture: str = "ministral3"
    query_growth: Annotated[float, Field(ge=0, le=1e3)] = 0.0
    query_growth_period: PositiveInt | None = None
    """None means the whole context."""

    def attention(self, block: int) -> Attention:
        if not (self.query_growth and self.query_growth_period):
            return super().attention(block)
        growth = PositionGrowth(self.query_growth, self.query_growth_period, self.maximum_context)
        return replace(super().attention(block), query_factor=growth)


FAMILY = Family(
    name="ministral3",
    spec=Ministral3Spec,
    hugging_face=replace(
        mistral.FAMILY.hugging_face,
        model_types=("ministral3",),
        classes=("Ministral3ForCausalLM",),
        defaults={
            **mistral.FAMILY.hugging_face.defaults,
            "vocab_size": 131072,
            "max_position_embeddings": 262144,
            "head_dim": 128,
            "num_hidden_layers": 34,
            "rms_norm_eps": 1e-5,
            "sliding_window": None,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e6,
                "factor": 16.0,
                "original_max_position_embeddings": 16384,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.1,
            },
        },
        rope_keys={
            "llama_4_scaling_beta": "query_growth",
            "original_max_position_embeddings": "query_growth_period",
            "max_position_embeddings": None,
        },
        ignored=(),
    ),
)
