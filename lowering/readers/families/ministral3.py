"""Ministral 3 and Devstral 2: Mistral with queries that grow with their position."""

from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field, PositiveInt

from lowering.model.parts.attention import Attention
from lowering.model.parts.positions import PositionGrowth
from lowering.model.spec import BaseSpec
from lowering.readers.draft import Draft
from lowering.readers.families import llama, mistral
from lowering.readers.family import Family
from lowering.readers.gguf.draft import GgufDraft
from lowering.readers.gguf.rope import ORIGINAL_CONTEXT
from lowering.rope import YarnScaling

_GROWTH = "attention.temperature_scale"
_MSCALE, _MSCALE_ALL = "rope.scaling.mscale", "rope.scaling.yarn_log_multiplier"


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


def _read_growth(draft: GgufDraft) -> None:
    draft.rename("rope.scaling_beta", _GROWTH)  # Ollama's
    draft.take("query_growth", draft.key(_GROWTH))
    if draft.values.get("query_growth"):
        draft.require(ORIGINAL_CONTEXT)
        draft.take("query_growth_period", draft.key(ORIGINAL_CONTEXT))
    if draft.get(kind := draft.key("rope.scaling.type")) == "":  # Ollama's, for Mistral Small 3
        draft.document[kind] = "none"


def _read_amplitude(draft: GgufDraft) -> None:
    """Of the two numbers that shape YaRN's amplitude, only Ollama's converter keeps both."""
    if not isinstance(scaling := draft.values.get("rope_scaling"), YarnScaling):
        return
    draft.rename("rope.scaling.mscale_all_dim", _MSCALE_ALL)
    if draft.values.get("query_growth"):
        draft.require(_MSCALE_ALL)
    mscale, all_dim = (draft.parse(draft.key(one), float | None) for one in (_MSCALE, _MSCALE_ALL))
    if not all_dim:
        return
    if mscale is None and all_dim != 1:
        draft.refuse(
            f"{draft.show(draft.key(_MSCALE_ALL))} is YaRN's mscale_all_dim, and the file lacks "
            "the mscale that goes with it; export the model's safetensors"
        )
    mscale = 1.0 if mscale is None else mscale
    draft.values["rope_scaling"] = replace(scaling, mscale=mscale, mscale_all_dim=all_dim)


def _refuse_mixed_layers(draft: Draft) -> None:
    if draft.get("sliding_window") and "full_attention" in str(draft.get("layer_types")):
        draft.refuse("layer_types has full_attention, but transformers gives all layers the window")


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
        prepare=_refuse_mixed_layers,
        ignored=(),
    ),
    gguf=replace(
        llama.GGUF,
        architecture="mistral3",
        multimodal=True,
        prepare=_read_growth,
        finish=_read_amplitude,
    ),
)
