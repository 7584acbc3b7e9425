"""Phi-3 and Phi-4: Llama with joined matrices, LongRoPE, and perhaps only part of a head turned."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, PositiveInt

from lowering.model.parts.positions import Rope
from lowering.model.spec import BaseSpec
from lowering.readers.draft import Draft
from lowering.readers.families import llama
from lowering.readers.family import Family, Gguf, HuggingFace
from lowering.readers.gguf.draft import GgufDraft
from lowering.readers.gguf.rope import ORIGINAL_CONTEXT, ROTATED_WIDTH, share_of
from lowering.readers.gguf.windows import WINDOW
from lowering.rope import LongRopeScaling

_DIVISORS = ("rope_factors_short.weight", "rope_factors_long.weight")
_AMPLITUDE = "rope.scaling.attn_factor"
# By the model's width and context. The windows of the long models cover their context.
_FIRST_WINDOWS = {(3072, 4096): 2047, (5120, 4096): 2047, (3072, 131072): 0, (5120, 131072): 0}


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


def _restore_window(draft: GgufDraft) -> None:
    """Files from Phi-3's first months have no key for it. Later ones have 0 for no window."""
    sizes = draft.size("model_width") or 0, draft.size("maximum_context") or 0
    if sizes in _FIRST_WINDOWS:
        draft.document.setdefault(draft.key(WINDOW), _FIRST_WINDOWS[sizes])
    draft.require(WINDOW)


def _read_rope(draft: GgufDraft) -> None:
    turned, width = draft.parse(draft.key(ROTATED_WIDTH), PositiveInt | None), draft.head_width()
    if turned and width:
        name = f"{draft.key(ROTATED_WIDTH)} over the head width"
        draft.set("turned_share", share_of(turned, width), name)
    # Ollama's converter writes empty tensors for a model that has no LongRoPE.
    stored = [name for name in _DIVISORS if name in draft.tensors and draft.tensors[name].nbytes]
    if draft.values.get("rope_scaling"):
        draft.refuse(*(f"tensor {name} is not supported beside another scaling" for name in stored))
    elif len(stored) == len(_DIVISORS):
        _read_long_rope(draft)
    elif stored or _is_stretched(draft):
        lost = (name for name in _DIVISORS if name not in stored)
        draft.refuse(*(f"tensor {name} is missing, which LongRoPE needs" for name in lost))


def _is_stretched(draft: GgufDraft) -> bool:
    original = draft.parse(draft.key(ORIGINAL_CONTEXT), int | None)
    return bool(original and original < (draft.size("maximum_context") or 0))


def _read_long_rope(draft: GgufDraft) -> None:
    draft.require(_AMPLITUDE)
    short, long = map(draft.for_each_pair, _DIVISORS)
    original = draft.parse(draft.key(ORIGINAL_CONTEXT), Annotated[int, Field(gt=1)])
    amplitude = draft.parse(draft.key(_AMPLITUDE), float | None)
    if short and long and original and (context := draft.size("maximum_context")):
        scaling = LongRopeScaling(short, long, original, context / original, amplitude)
        draft.set("rope_scaling", scaling, "rope_factors")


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
    gguf=Gguf(
        architecture="phi3",
        windows="every_block",
        tensors=llama.GGUF.tensors
        | {
            "blocks.N.attention.query": "blk.N.attn_qkv",
            "blocks.N.attention.key": "blk.N.attn_qkv",
            "blocks.N.attention.value": "blk.N.attn_qkv",
            "blocks.N.feed_forward.gate": "blk.N.ffn_up",
        },
        is_unused=lambda spec, stored_name: stored_name in _DIVISORS,  # the spec has them
        prepare=_restore_window,
        finish=_read_rope,
    ),
)
