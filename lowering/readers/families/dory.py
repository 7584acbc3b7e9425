"""Dory: a normalized GPT whose middle blocks run as often as the user chooses."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowering.model.decoder import Loop
from lowering.model.parts.attention import Attention
from lowering.model.parts.block import Block
from lowering.model.parts.ends import Head
from lowering.model.parts.norm import FixedNorm, Gain
from lowering.model.parts.normalized import (
    NormalizedFeedForward,
    OutputGatedAttention,
    Reinjection,
    SteppingBlock,
)
from lowering.model.spec import Count, Multiplier, TwoRopeSpec
from lowering.readers.draft import Draft
from lowering.readers.families import llama
from lowering.readers.family import Family, HuggingFace
from lowering.weights.lazy import FLOAT32, Weight

_EPSILON = 1e-6  # of each sum of squares; the config has no key for it
_COUNTS = ("num_hidden_layers", "n_input_layers", "n_recurrent_layers", "n_output_layers")


@dataclass(frozen=True, kw_only=True)
class DorySpec(TwoRopeSpec):
    architecture: str = "dory"
    loop_count: int = 2
    input_block_count: Count = 0
    output_block_count: Count = 0
    """So many first and last blocks run once."""
    stored_unit: Multiplier = 0.0177
    stored_step: Multiplier = 0.05
    """Released files count their gains in `stored_unit`, and one unit of a step is this much."""

    def block(self, number: int) -> Block:
        norm = _unit(self.model_width)
        return SteppingBlock(
            attention_norm=norm,
            attention=self.attention(number),
            attention_result_norm=norm,
            feed_forward_norm=norm,
            feed_forward=NormalizedFeedForward(
                **vars(self.feed_forward(number)), hidden_norm=_unit(self.feed_forward_width)
            ),
            feed_forward_result_norm=norm,
            steps=(
                Gain("attention_step", self.model_width),
                Gain("feed_forward_step", self.model_width),
            ),
        )

    def attention(self, block: int) -> Attention:
        plain, norm = super().attention(block), _unit(self.width_per_head)
        gain = Gain("attention.query_gain", plain.query_width)
        normalized = replace(plain, query_norm=norm, key_norm=norm, query_factor=gain)
        return OutputGatedAttention(**vars(normalized), gated_norm=_unit(plain.query_width))

    def schedule(self) -> tuple[Loop, ...]:
        start, stop = self.input_block_count, self.block_count - self.output_block_count
        loops = [Loop(range(start, stop), Reinjection(_unit(self.model_width)))] * self.loop_count
        return Loop(range(start)), *loops, Loop(range(stop, self.block_count))

    def head(self) -> Head:
        gain = Gain("logit_gain", self.vocabulary_size)
        return replace(super().head(), norm=_unit(self.model_width), gain=gain)

    def faults(self) -> Iterator[str]:
        if self.input_block_count + self.output_block_count >= self.block_count:
            yield "{input_block_count} and {output_block_count} leave none of {block_count} to loop"


def _unit(width: int) -> FixedNorm:
    return FixedNorm.to_unit_length(width, _EPSILON)


def _pair_layers(draft: Draft) -> None:
    """Released files count a block's attention and its feed-forward network as two layers."""
    kinds = draft.parse("layer_types", list[str] | None) or []
    counts = {key: draft.parse(key, int | None) for key in _COUNTS}
    total, first, looped, last = counts.values()
    if (
        total
        and first is not None
        and last is not None
        and looped not in (None, total - first - last)
    ):
        draft.refuse(f"{', '.join(map(draft.show, _COUNTS[1:]))} do not add up to {total} layers")
    if "mlp" not in kinds:
        return
    if set(kinds[1::2]) != {"mlp"} or any((count or 0) % 2 for count in counts.values()):
        draft.refuse("layer_types and the counts of layers do not pair each attention with an mlp")
    draft.document["layer_types"] = kinds[::2]
    for field, count in zip(
        ("block", "input_block", "output_block"), (total, first, last), strict=True
    ):
        if count is not None:
            draft.set(f"{field}_count", count // 2, f"half of {draft.names[f'{field}_count']}")


def _usual_name(stored_name: str) -> str:
    """Translate from the released files' names, which number those layers, to transformers'."""

    def paired(found: re.Match[str]) -> str:
        block, second = divmod(int(found[1]), 2)
        steps = {"attn_alpha": "lambda_1", "mlp_alpha": "lambda_2"}
        return f"layers.{block}.{steps.get(found[2], 'mlp' if second else 'self_attn')}"

    name = re.sub(r"layers\.(\d+)\.(mixer|attn_alpha|mlp_alpha)\b", paired, stored_name)
    name = name.removeprefix("backbone.").replace(".g_proj.", ".gate_proj.")
    return re.sub(r"\bembeddings\.", "embed_tokens.", name)


def _as_multiplied(spec: DorySpec, name: str, weight: Weight) -> Weight:
    """Give each gain as the number that the model multiplies by."""
    unit, root = spec.stored_unit, spec.model_width**0.5

    def convert(stored: NDArray[Any]) -> Any:
        if name.endswith("attention.query_gain.scale"):
            return np.square(stored * (spec.width_per_head**0.5 / unit))
        if name.endswith("attention.gate_gain.scale"):
            return np.square(stored * (root**0.5 / unit))
        if name.endswith("_step.scale"):
            return np.abs(stored * (spec.stored_step / unit))
        return stored * (1 / unit if name == "logit_gain.scale" else root)

    return weight.widened().mapped(convert, FLOAT32) if name.endswith(".scale") else weight


FAMILY = Family(
    name="dory",
    spec=DorySpec,
    loops_are_chosen=True,
    hugging_face=HuggingFace(
        model_types=("dory",),
        classes=("DoryForCausalLM",),
        defaults={
            "vocab_size": 131072,
            "max_position_embeddings": 8192,
            "hidden_size": 2560,
            "num_attention_heads": 16,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "num_hidden_layers": 36,
            "intermediate_size": 7168,
            "rope_theta": 1e7,
            "sliding_window": 1024,
            "n_input_layers": 8,
            "n_output_layers": 8,
        },
        keys={
            **llama.HUGGING_FACE.keys,
            "loop_count": "n_recurrent_loops",
            "input_block_count": "n_input_layers",
            "output_block_count": "n_output_layers",
            "stored_unit": "initializer_range",
            "stored_step": "ngpt_alpha_init",
        },
        windows="by_default",
        full_attention_period=4,
        window_theta="rope_local_base_freq",
        ships_code=True,
        tensors=llama.HUGGING_FACE.tensors
        | {
            "blocks.N.attention.query_gain.scale": "model.layers.N.self_attn.sqk",
            "blocks.N.attention.gate": "model.layers.N.self_attn.gate_proj",
            "blocks.N.attention.gate_gain.scale": "model.layers.N.self_attn.s_gate",
            "blocks.N.attention_step.scale": "model.layers.N.lambda_1",
            "blocks.N.feed_forward.gate_gain.scale": "model.layers.N.mlp.suv_gate",
            "blocks.N.feed_forward.up_gain.scale": "model.layers.N.mlp.suv_up",
            "blocks.N.feed_forward_step.scale": "model.layers.N.lambda_2",
            "logit_gain.scale": "lm_head.logit_scale",
        },
        usual_name=_usual_name,
        convert=_as_multiplied,
        prepare=_pair_layers,
        unsupported={
            "a cache of the last loop alone, whose result depends on how a prompt is cut": {
                "recurrent_kv_cache_mode": ("per_loop",)
            }
        },
        ignored=(),
    ),
)
