"""LoopCoder-V2's input to a later loop: the embedding, and the last loop's result one token back.

That result is fetched by an attention with a window of 2. So it waits in an ordinary cache, which
every runtime can carry, fork and rewind. Keys change sign from one position to the next, and each
query has the other sign, so the previous token gets all the weight.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx_ir import Value

from lowering.model.part import KVCache, Label, Part, PartWriter, present
from lowering.model.parts.norm import Norm
from lowering.ops.model.attention import ATTENTION, SKIPS_OWN_VALUE, SPLIT_HEADS
from lowering.ops.model.position_terms import ALTERNATION, PERIOD_VALUE

_KEY_SIZE = 16  # the two scores are then over 700 apart, and the lower one's weight is exactly 0


@dataclass(frozen=True, kw_only=True)
class PreviousToken(Part):
    norm: Norm | None
    head_count: int
    head_width: int
    """The stream is cut into heads of this width to be cached."""
    embedding_multiplier: float
    previous_multiplier: float

    def members(self) -> Iterator[Part]:
        yield from present(self.norm)

    def build(self, g: PartWriter, x: Value) -> Value:
        query, key, share = g.once(self, self._from_positions)
        both = key, g.through(x, self.norm)
        heads = (g(SPLIT_HEADS, one, head_count=self.head_count) for one in both)
        fetch = g.node(ATTENTION, query, *heads, g.mask, window=2)
        fetch.metadata_props[SKIPS_OWN_VALUE] = "1"
        (previous,) = fetch.outputs
        return g("Add", g.times(g.embedded, self.embedding_multiplier), g("Mul", previous, share))

    def caches(self, loop: int) -> Iterator[KVCache]:
        yield KVCache(self.head_count, self.head_width, 2)

    @property
    def label(self) -> Label:
        return Label("Previous token", "its result, plus this embedding", ("model_width",), "loop")

    def facts(self) -> Iterator[tuple[str, str]]:
        yield "between loops", "the embedding, plus the previous token's result"

    def _from_positions(self, g: PartWriter) -> tuple[Value, ...]:
        """Give the queries, the keys, and a multiplier that is 0 where no token comes before."""
        signs, width = g(ALTERNATION, g.positions), self.head_count * self.head_width
        query, key = (g("Mul", signs, g.filled(width, size)) for size in (-_KEY_SIZE, _KEY_SIZE))
        shares = g.new_constant("previous", np.array([0, self.previous_multiplier], np.float32))
        return query, key, g(PERIOD_VALUE, g.positions, shares, period=1)
