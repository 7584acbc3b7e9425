"""Dense Gemma 4: wider heads without a window, shared caches, and an embedding for each block."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from lowering.model.decoder import Decoder
from lowering.model.parts.attention import Attention, BorrowingAttention
from lowering.model.parts.block import Block, Branch
from lowering.model.parts.block_embeddings import BlockEmbeddingGate, BlockEmbeddings
from lowering.model.parts.feed_forward import GatedFeedForward
from lowering.model.parts.norm import FixedNorm, Gain
from lowering.model.parts.positions import Rope
from lowering.model.spec import Count, Multiplier
from lowering.readers.draft import Draft
from lowering.readers.families import gemma3, llama
from lowering.readers.family import Family, as_stored
from lowering.readers.gguf.draft import GgufDraft
from lowering.readers.gguf.rope import DIVISORS, share_of
from lowering.readers.gguf.windows import PATTERN, WINDOW
from lowering.rope import PerPairScaling, ProportionalScaling

_Size = Annotated[int, Field(gt=0, le=4096)]
_FULL, _SLIDING = "full_attention", "sliding_attention"
_STANDS_STILL = 1e29
"""GGUF stops a rotary pair with a divisor above this."""


@dataclass(frozen=True, kw_only=True)
class Gemma4Spec(gemma3.Gemma3Spec):
    architecture: str = "gemma4"
    score_divisor_squared: Multiplier = 1.0
    full_head_width: Annotated[_Size, Field(multiple_of=2)] | None = None
    full_key_value_head_count: _Size | None = None
    """These two are for the blocks that have no window. None means as in the others."""
    full_keys_as_values: bool = False
    """Whether those blocks make their values with the key matrix."""
    borrowing_block_count: Count = 0
    """So many last blocks attend to the cache of the last other block of their kind."""
    borrowers_are_twice_as_wide: bool = False
    """In their feed-forward network."""
    block_embedding_width: Count = 0

    def decoder(self) -> Decoder:
        embeddings = (self._block_embeddings(),) if self.block_embedding_width else ()
        return replace(super().decoder(), side_inputs=embeddings)

    def block(self, number: int) -> Block:
        block = replace(super().block(number), output_gain=Gain("output_gain", 1))
        if not self.block_embedding_width:
            return block
        gate = BlockEmbeddingGate(self._block_embeddings(), number)
        branch = Branch(None, gate, self.norm("block_embedding_norm"))
        return replace(block, further_branches=(branch,))

    def attention(self, block: int) -> Attention:
        attention, width = super().attention(block), self._head_width(block)
        if not self.slides(block):
            heads = self.full_key_value_head_count or self.key_value_head_count
            attention = replace(
                self.with_query_key_norms(attention, width, width),
                head_width=width,
                key_value_head_count=heads,
                keys_as_values=self.full_keys_as_values,
            )
        attention = replace(attention, value_norm=FixedNorm(width, self.rms_norm_epsilon))
        lender, kinds = self._lenders()[self.slides(block)], map(self.slides, self._borrowers())
        if block in self._borrowers():
            return BorrowingAttention(**vars(attention), lender=lender)
        return replace(attention, lends=block == lender and self.slides(block) in kinds)

    def rope(self, block: int) -> Rope | None:
        rope = super().rope(block)
        return rope and replace(rope, head_width=self._head_width(block))

    def feed_forward(self, block: int) -> GatedFeedForward:
        twice = self.borrowers_are_twice_as_wide and block in self._borrowers()
        width = self.feed_forward_width * (2 if twice else 1)
        return replace(super().feed_forward(block), hidden_width=width)

    def faults(self) -> Iterator[str]:
        if any(self.slides(block) not in self._lenders() for block in self._borrowers()):
            yield "{borrowing_block_count} leaves a block with no cache of its kind to share"
        if self.query_head_count % (self.full_key_value_head_count or 1):
            yield "{query_head_count} is not a multiple of {full_key_value_head_count}"

    def _head_width(self, block: int) -> int:
        return (not self.slides(block) and self.full_head_width) or self.width_per_head

    def _borrowers(self) -> range:
        return range(self.block_count - self.borrowing_block_count, self.block_count)

    def _lenders(self) -> dict[bool, int]:
        """Find the last block with a cache of its own, among those with a window and without."""
        return {self.slides(block): block for block in range(self._borrowers().start)}

    def _block_embeddings(self) -> BlockEmbeddings:
        sizes = self.vocabulary_size, self.model_width, self.block_embedding_width, self.block_count
        return BlockEmbeddings(*sizes, self.rms_norm_epsilon)


def _finish(draft: Draft) -> None:
    if (windowed := draft.values.get("windowed_blocks")) and (count := draft.size("block_count")):
        # transformers gives the last block full attention, whatever the config says.
        windowed = draft.values["windowed_blocks"] = [one for one in windowed if one != count - 1]
    if not draft.values["full_keys_as_values"]:
        draft.values["full_key_value_head_count"] = None
    if "per_layer_config" in draft.document:
        _read_full_blocks(draft, set(range(draft.size("block_count") or 0)) - set(windowed or ()))
    is_other_size = draft.get("vocab_size_per_layer_input") != draft.get("vocab_size")
    if draft.values["block_embedding_width"] and is_other_size:
        draft.refuse(
            f"{draft.show('vocab_size_per_layer_input')} is not {draft.show('vocab_size')}"
        )


def _read_full_blocks(draft: Draft, full: set[int]) -> None:
    """Read the heads of the blocks with no window, as transformers saves them: block by block."""
    changes = draft.parse("per_layer_config", dict[str, dict[str, Any]] | None) or {}
    fields = {"head_dim": "full_head_width", "num_key_value_heads": "full_key_value_head_count"}
    first: dict[str, Any] = next(iter(changes.values()), {})
    listed = {int(block) for block, one in changes.items() if block.isdecimal() and one == first}
    if changes and (listed != full or len(changes) > len(full) or first.keys() - fields):
        draft.refuse("per_layer_config changes more than the heads of all full_attention layers")
    for key, field in fields.items():
        draft.set(field, first.get(key), f"per_layer_config's {key}")


def _is_unused(spec: Gemma4Spec, stored_name: str) -> bool:
    """Released files keep the keys and values of blocks that make none."""
    found = re.search(r"\.(\d+)\.(self_attn\.[kv]_(proj|norm)|attn_[kv](_norm)?)\.", stored_name)
    return bool(found and int(found[1]) >= spec.block_count - spec.borrowing_block_count)


def _read_blocks(draft: GgufDraft) -> None:
    """Gather what a GGUF file says block by block into the settings for each kind of block."""
    _check_head_widths(draft)
    _read_turning_share(draft)
    if not (count := draft.size("block_count")) or "windowed_blocks" not in draft.values:
        return
    full = [block for block in range(count) if block not in draft.values["windowed_blocks"]]
    if count - 1 not in full:
        # transformers gives the last block full attention, and llama.cpp follows the pattern.
        draft.refuse(f"{draft.key(PATTERN)} gives the last block a window")
        return
    draft.values["full_keys_as_values"] = f"blk.{full[0]}.attn_v.weight" not in draft.tensors

    if heads := _two_sizes(draft, "key_value_head_count", "attention.head_count_kv", full):
        draft.set("full_key_value_head_count", heads, draft.names["key_value_head_count"])
    shared = draft.parse(draft.key("attention.shared_kv_layers"), Count | None) or 0
    borrowers = range(count - shared, count)
    if width := _two_sizes(draft, "feed_forward_width", "feed_forward_length", borrowers):
        draft.values["borrowers_are_twice_as_wide"] = True
        if width != 2 * draft.values["feed_forward_width"]:
            draft.refuse(f"{draft.key('feed_forward_length')} changes, but does not double")


def _two_sizes(draft: GgufDraft, field: str, name: str, blocks: Container[int]) -> int | None:
    """If an array has one size for `blocks`, give that, and set the field to the others' size."""
    if isinstance(draft.values.get(field), list) and (sizes := draft.for_each_block(name, int)):
        inside = {size for block, size in enumerate(sizes) if block in blocks}
        outside = {size for block, size in enumerate(sizes) if block not in blocks}
        if len(inside) == len(outside) == 1 and (size := int(inside.pop())):
            draft.values[field] = outside.pop()
            return size
    return None


def _check_head_widths(draft: GgufDraft) -> None:
    for kind in ("", "_swa"):
        width = draft.key(f"attention.key_length{kind}")
        for name in ("attention.value_length", "rope.dimension_count"):
            if draft.get(key := draft.key(name + kind)) not in (None, draft.get(width)):
                draft.refuse(f"{draft.show(key)} is not {draft.show(width)}")


def _read_turning_share(draft: GgufDraft) -> None:
    if not isinstance(scaling := draft.values.get("rope_scaling"), PerPairScaling):
        draft.refuse(f"tensor {DIVISORS} is missing")
        return
    divisors, turning = scaling.divisors, scaling.divisors.count(1)
    fits = 0 < 2 * len(divisors) == draft.values.get("full_head_width")
    if fits and all(divisor > _STANDS_STILL for divisor in divisors[turning:]):
        draft.values["rope_scaling"] = ProportionalScaling(share_of(turning, len(divisors)))


FAMILY = Family(
    name="gemma4",
    spec=Gemma4Spec,
    hugging_face=replace(
        gemma3.HUGGING_FACE,
        model_types=("gemma4_text",),
        classes=("Gemma4ForCausalLM", "Gemma4TextModel"),
        defaults={
            **gemma3.HUGGING_FACE.defaults,
            "vocab_size": 262144,
            "num_hidden_layers": 30,
            "sliding_window": 512,
            "final_logit_softcapping": None,
            "global_head_dim": 512,
            "attention_k_eq_v": False,
            "hidden_size_per_layer_input": 256,
            "vocab_size_per_layer_input": 262144,
            "rope_parameters": {
                _SLIDING: {"rope_theta": 1e4},
                _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25},
            },
        },
        keys={
            **llama.ATTENTION_BIAS,
            "logit_cap": "final_logit_softcapping",
            "full_head_width": "global_head_dim",
            "full_key_value_head_count": "num_global_key_value_heads",
            "full_keys_as_values": "attention_k_eq_v",
            "borrowing_block_count": "num_kv_shared_layers",
            "borrowers_are_twice_as_wide": "use_double_wide_mlp",
            "block_embedding_width": "hidden_size_per_layer_input",
        },
        full_attention_period=6,
        tensors=gemma3.HUGGING_FACE.tensors
        | {
            "block_embeddings.table": "model.embed_tokens_per_layer",
            "block_embeddings.projection": "model.per_layer_model_projection",
            "block_embeddings.norm": "model.per_layer_projection_norm",
            "blocks.N.block_embedding.gate": "model.layers.N.per_layer_input_gate",
            "blocks.N.block_embedding.output": "model.layers.N.per_layer_projection",
            "blocks.N.block_embedding_norm": "model.layers.N.post_per_layer_input_norm",
            "blocks.N.output_gain.scale": "model.layers.N.layer_scalar",
        },
        convert=as_stored,
        is_unused=_is_unused,
        finish=_finish,
        unsupported={
            **gemma3.HUGGING_FACE.unsupported,
            "a mixture of experts": {"enable_moe_block": (False,)},
            # Images' tokens see each other. Text is causal.
            "attention to later tokens": {"use_bidirectional_attention": (False, "vision")},
        },
        ignored=("hidden_act", "num_experts", "top_k_experts", "expert_intermediate_size"),
    ),
    gguf=replace(
        gemma3.GGUF,
        architecture="gemma4",
        keys={
            **gemma3.GGUF.keys,
            "head_width": "attention.key_length_swa",
            "full_head_width": "attention.key_length",
            "borrowing_block_count": "attention.shared_kv_layers",
            "block_embedding_width": "embedding_length_per_layer_input",
        },
        defaults={},
        ignored=("expert_feed_forward_length",),
        tensors=gemma3.GGUF.tensors
        | {
            "block_embeddings.table": "per_layer_token_embd",
            "block_embeddings.projection": "per_layer_model_proj",
            "block_embeddings.norm": "per_layer_proj_norm",
            "blocks.N.block_embedding.gate": "blk.N.inp_gate",
            "blocks.N.block_embedding.output": "blk.N.proj",
            "blocks.N.block_embedding_norm": "blk.N.post_norm",
            "blocks.N.output_gain": "blk.N.layer_output_scale",
        },
        is_unused=_is_unused,
        prepare=lambda draft: draft.require(WINDOW, "rope.freq_base", "attention.key_length_swa"),
        finish=_read_blocks,
    ),
)
