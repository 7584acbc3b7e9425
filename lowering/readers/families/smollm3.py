"""SmolLM3: Llama with no rope in some blocks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import PositiveInt

from lowering.model.parts.positions import Rope
from lowering.model.spec import BaseSpec
from lowering.readers.draft import Draft
from lowering.readers.families import llama
from lowering.readers.family import Family
from lowering.readers.gguf.draft import GgufDraft


@dataclass(frozen=True, kw_only=True)
class SmolLM3Spec(BaseSpec):
    architecture: str = "smollm3"
    blocks_without_rope: tuple[int, ...] = ()

    def rope(self, block: int) -> Rope | None:
        return None if block in self.blocks_without_rope else super().rope(block)

    def faults(self) -> Iterator[str]:
        if not set(self.blocks_without_rope) <= set(range(self.block_count)):
            yield "{blocks_without_rope} names a block outside {block_count}"


def _read_blocks_without_rope(draft: Draft) -> None:
    """They are also the ones that get a window, unless `layer_types` says which do."""
    blocks = range(draft.size("block_count") or 0)
    has_rope = draft.parse("no_rope_layers", list[Literal[0, 1]] | None)
    period = draft.parse("no_rope_layer_interval", PositiveInt) or 1
    if has_rope is None:
        has_rope = [(block + 1) % period for block in blocks]
    elif len(has_rope) < len(blocks):
        draft.refuse(f"no_rope_layers has {len(has_rope)} entries for {len(blocks)} layers")
    without = [block for block, turns in zip(blocks, has_rope, strict=False) if not turns]
    draft.set("blocks_without_rope", without, "no_rope_layers")
    windows = draft.get("use_sliding_window") and draft.get("sliding_window")
    if draft.get("layer_types") is None:
        kinds = ("sliding" if windows and block in without else "full" for block in blocks)
        draft.document["layer_types"] = [f"{kind}_attention" for kind in kinds]


def _read_rope_pattern(draft: GgufDraft) -> None:
    """Older files have no pattern, and llama.cpp takes the released model's for all."""
    name = "attention.rope_pattern"
    usual = [(block + 1) % 4 for block in range(draft.size("block_count") or 0)]
    has_rope = (draft.for_each_block(name, bool) or []) if draft.has(name) else usual
    without = [block for block, turns in enumerate(has_rope) if not turns]
    draft.set("blocks_without_rope", without, draft.key(name))


FAMILY = Family(
    name="smollm3",
    spec=SmolLM3Spec,
    hugging_face=replace(
        llama.HUGGING_FACE,
        model_types=("smollm3",),
        classes=("SmolLM3ForCausalLM",),
        defaults={
            **llama.HUGGING_FACE.defaults,
            "vocab_size": 128256,
            "max_position_embeddings": 32768,
            "hidden_size": 2048,
            "num_attention_heads": 16,
            "num_key_value_heads": 4,
            "num_hidden_layers": 36,
            "rope_theta": 2e6,
            "tie_word_embeddings": True,
            "no_rope_layer_interval": 4,
        },
        windows="on_request",
        prepare=_read_blocks_without_rope,
        ignored=("sliding_window",),
    ),
    gguf=replace(llama.GGUF, architecture="smollm3", windows="unknown", prepare=_read_rope_pattern),
)
