"""Dense Granite 4 in its hybrid class, where every layer is attention and there are no experts."""

from dataclasses import dataclass, replace

from lowering.model.parts.positions import Rope
from lowering.readers.draft import Draft
from lowering.readers.families import granite
from lowering.readers.family import Family
from lowering.readers.gguf.draft import GgufDraft

_GRANITE = granite.FAMILY.hugging_face
_ROPE_SWITCH = "rope.scaling.finetuned"
_SHARED_WIDTH = "expert_shared_feed_forward_length"


@dataclass(frozen=True, kw_only=True)
class GraniteHybridSpec(granite.GraniteSpec):
    architecture: str = "granitemoehybrid"
    has_rope: bool = True

    def rope(self, block: int) -> Rope | None:
        return super().rope(block) if self.has_rope else None


def _read_layers(draft: Draft) -> None:
    kinds = draft.parse("layer_types", list[str] | None) or ["mamba"]
    if set(kinds) - {"attention", "full_attention"}:
        draft.refuse(f"{draft.show('layer_types')}: Mamba layers are not supported")
    if draft.get("num_local_experts"):
        draft.refuse(f"{draft.show('num_local_experts')}: a mixture of experts is not supported")
    draft.document["layer_types"] = None
    draft.set("has_rope", draft.get("position_embedding_type") == "rope", "position_embedding_type")


def _is_hybrid(draft: GgufDraft) -> bool:
    """The converter calls such a model `granite`, and still writes the hybrid class's keys."""
    return draft.architecture == "granite" and any(map(draft.has, (_ROPE_SWITCH, _SHARED_WIDTH)))


def _read_shared_width(draft: GgufDraft) -> None:
    """The usual key has the width of the experts, of which there are none."""
    if draft.has(_SHARED_WIDTH):
        draft.take("feed_forward_width", draft.key(_SHARED_WIDTH))


FAMILY = Family(
    name="granitemoehybrid",
    spec=GraniteHybridSpec,
    hugging_face=replace(
        _GRANITE,
        model_types=("granitemoehybrid",),
        classes=("GraniteMoeHybridForCausalLM",),
        defaults={**_GRANITE.defaults, "num_local_experts": 8, "shared_intermediate_size": 1024},
        keys={**_GRANITE.keys, "feed_forward_width": "shared_intermediate_size"},
        tensors=_GRANITE.tensors
        | {
            "blocks.N.feed_forward.gate": "model.layers.N.shared_mlp.input_linear",
            "blocks.N.feed_forward.up": "model.layers.N.shared_mlp.input_linear",
            "blocks.N.feed_forward.down": "model.layers.N.shared_mlp.output_linear",
        },
        prepare=_read_layers,
        unsupported={"another norm": {"normalization_function": ("rmsnorm",)}},
        ignored=("mamba_*", "num_experts_per_tok"),
    ),
    gguf=replace(
        granite.GGUF,
        keys={**granite.GGUF.keys, "has_rope": _ROPE_SWITCH},
        ignored=("ssm.*",),
        finish=_read_shared_width,
        recognize=_is_hybrid,
    ),
)
