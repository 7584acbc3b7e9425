"""Nanbeige: Llama's blocks, run several times with the final norm between the loops."""

from dataclasses import dataclass, replace

from lowering.model.decoder import Loop
from lowering.model.spec import BaseSpec
from lowering.readers.draft import Draft
from lowering.readers.families import llama
from lowering.readers.family import Family

_OFF = (False,)


@dataclass(frozen=True, kw_only=True)
class NanbeigeSpec(BaseSpec):
    architecture: str = "nanbeige"
    loop_count: int = 1
    skip_norm_between_loops: bool = False

    def schedule(self) -> tuple[Loop, ...]:
        blocks = range(self.block_count)
        between = None if self.skip_norm_between_loops else self.head().norm
        return Loop(blocks), *[Loop(blocks, between)] * (self.loop_count - 1)


def _count_loops(draft: Draft) -> None:
    """Let a loss weight for each earlier loop overrule `num_loops`, as the publisher does."""
    if weights := draft.parse("loop_loss_weights", list[float] | None):
        draft.set("loop_count", len(weights) + 1, "1 + the length of loop_loss_weights")


FAMILY = Family(
    name="nanbeige",
    spec=NanbeigeSpec,
    hugging_face=replace(
        llama.HUGGING_FACE,
        model_types=("nanbeige",),
        classes=("NanbeigeForCausalLM",),
        keys={
            **llama.HUGGING_FACE.keys,
            "loop_count": "num_loops",
            "skip_norm_between_loops": "skip_loop_final_norm",
        },
        finish=_count_loops,
        ships_code=True,
        unsupported={
            "looping over only the middle blocks": {"enable_double_loop_split": _OFF},
            "a cache that the loops share": {"loop_share_kv": _OFF},
            "attention across blocks": {"enable_depth_attention": _OFF},
            "a norm on queries and keys": {"qk_layernorm": _OFF},
            "a hyper-connection": {"enable_hyper_connection": _OFF, "enable_mhc": _OFF},
            "an n-gram embedding": {
                "emb_neighbor_num": (),
                "emb_split_num": (),
                "ngram_vocab_size_ratio": (),
                "insert_ngram_layer_idx": ([],),
                "ngram_insert_all_layers": _OFF,
            },
        },
    ),
    gguf=replace(
        llama.GGUF,
        architecture="nanbeige",
        keys={"loop_count": "num_loops", "skip_norm_between_loops": "skip_loop_final_norm"},
        windows="unknown",
    ),
)
