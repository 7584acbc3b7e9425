"""A spec is a model's settings as a flat record. It is validated, stored, and composed of parts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from lowering.model.decoder import Decoder, Loop
from lowering.model.parts.attention import Attention
from lowering.model.parts.block import Block
from lowering.model.parts.ends import Embedding, Head
from lowering.model.parts.feed_forward import GatedFeedForward
from lowering.model.parts.gated_loop_attention import GatedLoopAttention
from lowering.model.parts.norm import Norm
from lowering.model.parts.positions import Rope
from lowering.rope import RopeScaling
from lowering.weights.roles import Role

Multiplier = Annotated[float, Field(allow_inf_nan=False, ge=1e-6, le=1e6)]
"""The type of a field that multiplies or divides activations."""
Count = Annotated[int, Field(ge=0, le=4096)]


@dataclass(frozen=True, kw_only=True)
class BaseSpec:
    """The settings of a plain decoder, and the parts that they stand for.

    A family that computes something else has a subclass, which adds fields with defaults and
    overrides the methods whose parts differ. Making a spec checks nothing: reading validates it.
    """

    architecture: str = "llama"
    """The family's name. It says which class a stored spec has, and the fields say the rest."""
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

    @property
    def width_per_head(self) -> int:
        return self.head_width or self.model_width // self.query_head_count

    def decoder(self) -> Decoder:
        """Compose the model that the settings describe."""
        return Decoder(
            architecture=self.architecture,
            maximum_context=self.maximum_context,
            embedding=self.embedding(),
            blocks=tuple(map(self.block, range(self.block_count))),
            schedule=self.schedule(),
            head=self.head(),
        )

    def embedding(self) -> Embedding:
        return Embedding(self.vocabulary_size, self.model_width)

    def block(self, number: int) -> Block:
        return Block(
            attention_norm=self.norm("attention_norm"),
            attention=self.attention(number),
            feed_forward_norm=self.norm("feed_forward_norm"),
            feed_forward=self.feed_forward(number),
        )

    def feed_forward(self, block: int) -> GatedFeedForward:
        return GatedFeedForward(self.model_width, self.feed_forward_width, self.feed_forward_bias)

    def attention(self, block: int) -> Attention:
        attention = Attention(
            width=self.model_width,
            query_head_count=self.query_head_count,
            key_value_head_count=self.key_value_head_count,
            head_width=self.width_per_head,
            rope=self.rope(block),
            window=self.effective_window(self.sliding_window) if self.slides(block) else None,
            query_key_value_bias=self.query_key_value_bias,
            output_bias=self.attention_output_bias,
        )
        if not self.query_key_norm:
            return attention
        return self.with_query_key_norms(attention, self.width_per_head, self.width_per_head)

    def with_query_key_norms(self, attention: Attention, queries: int, keys: int) -> Attention:
        """Normalize queries and keys, in runs of so many channels."""
        epsilon = self.rms_norm_epsilon
        return replace(
            attention,
            query_norm=Norm("attention.query_norm", queries, epsilon),
            key_norm=Norm("attention.key_norm", keys, epsilon, Role.KEY_SCALE),
        )

    def with_result_norms(self, block: Block) -> Block:
        """Normalize each branch's result before it is added."""
        return replace(
            block,
            attention_result_norm=self.norm("attention_result_norm"),
            feed_forward_result_norm=self.norm("feed_forward_result_norm"),
        )

    def rope(self, block: int) -> Rope | None:
        return Rope(self.width_per_head, self.rope_theta, self.rope_scaling)

    def slides(self, block: int) -> bool:
        """Whether `sliding_window` applies to the block."""
        listed = self.windowed_blocks is None or block in self.windowed_blocks
        return listed and self.sliding_window is not None

    def schedule(self) -> tuple[Loop, ...]:
        return (Loop(range(self.block_count)),)

    def head(self) -> Head:
        return Head(self.norm("final_norm"), self.vocabulary_size, self.tied_embeddings)

    def norm(self, name: str) -> Norm:
        return Norm(name, self.model_width, self.rms_norm_epsilon)

    def faults(self) -> Iterator[str]:
        """Say how a family's own fields do not fit the others. `{field}` names one."""
        yield from ()

    def effective_window(self, window: int | None) -> int | None:
        """Give the window, or None if it covers the whole context."""
        return window if window and window < self.maximum_context else None


@dataclass(frozen=True, kw_only=True)
class TwoRopeSpec(BaseSpec):
    """The blocks with a window have a rope of their own."""

    window_rope_theta: float = 10000.0
    window_rope_scaling: RopeScaling | None = None

    def rope(self, block: int) -> Rope | None:
        if not self.slides(block):
            return super().rope(block)
        return Rope(self.width_per_head, self.window_rope_theta, self.window_rope_scaling)


@dataclass(frozen=True, kw_only=True)
class Spec(BaseSpec):
    """The short way to write the common case: a plain decoder, or one with IQuest's gated loop."""

    loop_count: int = 1
    loop_window: int | None = None
    """The window of the local branch, in every loop after the first."""

    def attention(self, block: int) -> Attention:
        plain = super().attention(block)
        if self.loop_count == 1:
            return plain
        window = self.effective_window(self.loop_window)
        return GatedLoopAttention(**vars(plain), loop_window=window)

    def schedule(self) -> tuple[Loop, ...]:
        return super().schedule() * self.loop_count
