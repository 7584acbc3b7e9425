"""Ouro: every block runs several times, with a norm on each branch's result and between loops."""

from dataclasses import dataclass

from lowering.model.decoder import Loop
from lowering.model.parts.block import Block
from lowering.model.spec import BaseSpec
from lowering.readers.draft import Draft
from lowering.readers.families import llama, qwen2
from lowering.readers.family import Family, HuggingFace


@dataclass(frozen=True, kw_only=True)
class OuroSpec(BaseSpec):
    architecture: str = "ouro"
    loop_count: int = 4

    def block(self, number: int) -> Block:
        return self.with_result_norms(super().block(number))

    def schedule(self) -> tuple[Loop, ...]:
        blocks = range(self.block_count)
        return Loop(blocks), *[Loop(blocks, self.head().norm)] * (self.loop_count - 1)


def _refuse_early_exits(draft: Draft) -> None:
    """The exit gate only chooses which loop's state the head reads. At 1 it is the last's."""
    threshold = draft.parse("early_exit_threshold", float | None)
    if threshold is not None and threshold < 1:
        draft.refuse(
            f"{draft.show('early_exit_threshold')} is below 1: reading an earlier loop's state "
            "is not supported"
        )


FAMILY = Family(
    name="ouro",
    spec=OuroSpec,
    hugging_face=HuggingFace(
        model_types=("ouro",),
        classes=("OuroForCausalLM",),
        defaults=qwen2.FAMILY.hugging_face.defaults,
        keys={"loop_count": "total_ut_steps"},
        windows="on_request",
        ships_code=True,
        tensors=llama.HUGGING_FACE.tensors
        | {
            "blocks.N.attention_result_norm": "model.layers.N.input_layernorm_2",
            "blocks.N.feed_forward_result_norm": "model.layers.N.post_attention_layernorm_2",
        },
        is_unused=lambda spec, name: "early_exit_gate." in name,
        finish=_refuse_early_exits,
        unsupported={"reading an earlier loop's state": {"early_exit_step": ()}},
        ignored=("sliding_window",),
    ),
)
