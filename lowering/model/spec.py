"""One frozen description of a decoder, whatever file it came from."""

import math
from dataclasses import dataclass
from typing import Literal

from lowering.rope import RopeScaling

Architecture = Literal["llama", "mistral", "qwen2", "qwen3", "iquestcoder", "iquestloopcoder"]


def is_matrix(name: str) -> bool:
    """Whether a precision applies to the weight of this name."""
    return name.endswith(".weight") and ".loop_gate." not in name


@dataclass(frozen=True, kw_only=True)
class Spec:
    """Making a Spec checks nothing: `build` and `export` validate it."""

    architecture: Architecture = "llama"
    """The family's name. The other fields alone decide what is computed."""
    vocabulary_size: int
    maximum_context: int
    model_width: int
    query_head_count: int
    key_value_head_count: int
    block_count: int
    feed_forward_width: int
    rms_norm_epsilon: float = 1e-5
    rope_theta: float = 10000.0
    sliding_window: int | None = None
    """How many tokens a query sees, itself included."""

    windowed_blocks: tuple[int, ...] | None = None
    """The blocks that `sliding_window` applies to. None means all."""
    head_width: int | None = None
    """None means `model_width / query_head_count`."""
    rope_scaling: RopeScaling | None = None
    query_key_value_bias: bool = False
    attention_output_bias: bool = False
    feed_forward_bias: bool = False
    query_key_norm: bool = False
    tied_embeddings: bool = False
    loop_count: int = 1
    loop_window: int | None = None
    """The window of the local branch, in every loop after the first."""

    @property
    def width_per_head(self) -> int:
        return self.head_width or self.model_width // self.query_head_count

    def window(self, loop: int, block: int) -> int | None:
        """The window over a block's own keys, or None where it sees the whole context."""
        if loop > 0:
            window = self.loop_window
        elif self.windowed_blocks is None or block in self.windowed_blocks:
            window = self.sliding_window
        else:
            window = None
        return window if window and window < self.maximum_context else None

    def windows(self) -> list[int | None]:
        """The window of each block of each loop, in order. Each has a cache of its own."""
        loops, blocks = range(self.loop_count), range(self.block_count)
        return [self.window(loop, block) for loop in loops for block in blocks]

    def slot_bytes(self, value_bytes: int) -> int:
        """What one token's keys and values take in one cache."""
        return 2 * self.key_value_head_count * self.width_per_head * value_bytes

    def parameter_count(self) -> int:
        return sum(map(math.prod, self.weight_shapes().values()))

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight of the model, by name. Matrices are [out, in]."""
        shapes: dict[str, tuple[int, ...]] = {
            "token_embedding.weight": (self.vocabulary_size, self.model_width)
        }
        per_block = self._block_weight_shapes()
        for block in range(self.block_count):
            shapes |= {f"blocks.{block}.{name}": shape for name, shape in per_block.items()}
        shapes["final_norm.scale"] = (self.model_width,)
        if not self.tied_embeddings:
            shapes["language_model_head.weight"] = (self.vocabulary_size, self.model_width)
        return shapes

    def _block_weight_shapes(self) -> dict[str, tuple[int, ...]]:
        width, hidden, head = self.model_width, self.feed_forward_width, self.width_per_head
        queries, keys = self.query_head_count * head, self.key_value_head_count * head
        projections = {
            "attention.query": (queries, width, self.query_key_value_bias),
            "attention.key": (keys, width, self.query_key_value_bias),
            "attention.value": (keys, width, self.query_key_value_bias),
            "attention.output": (width, queries, self.attention_output_bias),
            "feed_forward.gate": (hidden, width, self.feed_forward_bias),
            "feed_forward.up": (hidden, width, self.feed_forward_bias),
            "feed_forward.down": (width, hidden, self.feed_forward_bias),
        }
        if self.loop_count > 1:
            projections["loop_gate"] = (self.query_head_count, head, True)
        norms = {"attention_norm": width, "feed_forward_norm": width}
        if self.query_key_norm:
            norms |= {"attention.query_norm": head, "attention.key_norm": head}

        shapes: dict[str, tuple[int, ...]] = {f"{name}.scale": (n,) for name, n in norms.items()}
        for name, (outputs, inputs, biased) in projections.items():
            shapes[f"{name}.weight"] = (outputs, inputs)
            if biased:
                shapes[f"{name}.bias"] = (outputs,)
        return shapes
