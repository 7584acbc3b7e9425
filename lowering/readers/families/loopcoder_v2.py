"""LoopCoder-V2: IQuest's loop, where a later loop starts from the previous token's result."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pydantic import NonNegativeInt

from lowering.model.decoder import Loop
from lowering.model.parts.attention import Attention
from lowering.model.parts.gated_loop_attention import StreamGatedLoopAttention
from lowering.model.parts.previous_token import PreviousToken
from lowering.model.spec import Multiplier, Spec
from lowering.readers.draft import Draft
from lowering.readers.families import iquest
from lowering.readers.family import Family


@dataclass(frozen=True, kw_only=True)
class LoopCoderV2Spec(Spec):
    architecture: str = "iquestpltcoder"
    loop_embedding_multiplier: Multiplier | None = None
    loop_result_multiplier: Multiplier | None = None
    """A later loop's input is these times the embedding and the last result. None means 1."""
    norm_between_loops: bool = True
    gate_reads_stream: bool = True
    """Otherwise it reads the query, as in the first LoopCoder."""

    def attention(self, block: int) -> Attention:
        attention = super().attention(block)
        if self.loop_count == 1 or not self.gate_reads_stream:
            return attention
        return StreamGatedLoopAttention(**vars(attention), gate_norm=self.norm("loop_gate_norm"))

    def schedule(self) -> tuple[Loop, ...]:
        before = PreviousToken(
            norm=self.norm("final_norm") if self.norm_between_loops else None,
            head_count=self.model_width // self.width_per_head,
            head_width=self.width_per_head,
            embedding_multiplier=self.loop_embedding_multiplier or 1,
            previous_multiplier=self.loop_result_multiplier or 1,
        )
        blocks = range(self.block_count)
        return Loop(blocks), *[Loop(blocks, before)] * (self.loop_count - 1)

    def faults(self) -> Iterator[str]:
        if self.model_width % self.width_per_head:
            yield "{model_width} is not a multiple of {head_width}"


def _finish(draft: Draft) -> None:
    # It counts the tokens before the query and after it, as flash attention does.
    match draft.parse("plt_window_size", list[NonNegativeInt] | None):
        case [before, 0]:
            draft.set("loop_window", before + 1, "1 + plt_window_size[0]")
        case [*_] | None:
            draft.refuse(f"{draft.show('plt_window_size')} is not [tokens before the query, 0]")
    if draft.size("loop_count") == 1:
        draft.refuse(f"{draft.show('plt_num_loops')} runs the publisher's code as another model")
    # Its config class and its model's code have different defaults for these.
    for key in ("plt_num_loops", "plt_normalize_per_loop", "plt_gate_use_hidden_states"):
        if key not in draft.document:
            draft.refuse(f"{key} is missing")


FAMILY = Family(
    name="iquestpltcoder",
    spec=LoopCoderV2Spec,
    hugging_face=replace(
        iquest.HUGGING_FACE,
        model_types=("iquestpltcoder",),
        classes=("IQuestPLTCoderForCausalLM",),
        defaults={
            **iquest.HUGGING_FACE.defaults,
            "vocab_size": 75904,
            "max_position_embeddings": 131072,
            "num_hidden_layers": 14,
        },
        keys={
            **iquest.HUGGING_FACE.keys,
            "loop_count": "plt_num_loops",
            "loop_embedding_multiplier": "plt_emb_scale",
            "loop_result_multiplier": "plt_hidden_scale",
            "norm_between_loops": "plt_normalize_per_loop",
            "gate_reads_stream": "plt_gate_use_hidden_states",
        },
        tensors=iquest.HUGGING_FACE.tensors
        | {
            "blocks.N.loop_gate": "model.layers.N.self_attn.plt_gate",
            "blocks.N.loop_gate_norm": "model.layers.N.self_attn.plt_gate.gate_norm",
        },
        finish=_finish,
        ignored=(),
    ),
)
