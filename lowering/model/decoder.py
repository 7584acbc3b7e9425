"""A model as an embedding, blocks, a schedule of loops over those blocks, and a head."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lowering.model.part import KVCache, Part, present
from lowering.model.parts.block import Block
from lowering.model.parts.ends import Embedding, Head
from lowering.model.parts.positions import Rope
from lowering.weights.roles import Parameter, Role


class Loop(NamedTuple):
    """One run through some of the blocks. Each visit to a block has caches of its own."""

    blocks: range
    before: Part | None = None
    """What the residual stream goes through first. Its weights belong to no block."""


class Visit(NamedTuple):
    loop: int
    """How often the block has been visited before."""
    block: int
    before: Part | None


@dataclass(frozen=True, kw_only=True)
class Decoder:
    architecture: str
    maximum_context: int
    embedding: Embedding
    side_inputs: tuple[Part, ...] = ()
    """What is made of the embedding once, for the blocks to read beside the stream."""
    blocks: tuple[Block, ...]
    schedule: tuple[Loop, ...]
    head: Head

    def visits(self) -> Iterator[Visit]:
        """Go through the blocks in the order in which they run."""
        earlier = Counter[int]()
        for loop in self.schedule:
            for block in loop.blocks:
                yield Visit(earlier[block], block, loop.before if block == loop.blocks[0] else None)
                earlier[block] += 1

    @property
    def loop_count(self) -> int:
        """How often the most visited block runs."""
        return 1 + max(visit.loop for visit in self.visits())

    def caches(self) -> list[KVCache]:
        """List the caches in the order in which an export numbers them."""
        return [
            cache
            for loop, block, before in self.visits()
            for part in present(before, self.blocks[block])
            for cache in part.caches(loop)
        ]

    def windows(self) -> list[int | None]:
        """List how far each visit's attention sees. None is the whole context."""
        return [self.blocks[v.block].attention.window_in(v.loop) for v in self.visits()]

    def ropes(self) -> set[Rope]:
        return {block.attention.rope for block in self.blocks if block.attention.rope}

    @property
    def rope_switch(self) -> int | None:
        """The length past which a sequence has other rotary angles, if there is one."""
        return next((rope.switch for rope in self.ropes() if rope.switch), None)

    def parts(self) -> Iterator[Part]:
        """Give every part, down to the smallest."""
        return (m for _, part in self._placed_parts() for m in part.walk() if isinstance(m, Part))

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """Every weight of the model, by name. One that parts share is listed once."""
        declared: dict[str, Parameter] = {}
        for block, part in self._placed_parts():
            own = (m.in_block(block) for m in part.walk() if isinstance(m, Parameter))
            declared |= {parameter.name: parameter for parameter in sorted(own, key=_rank)}
        return declared

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: parameter.shape for name, parameter in self.parameters.items()}

    def parameter_count(self) -> int:
        return sum(map(math.prod, self.weight_shapes().values()))

    def _placed_parts(self) -> list[tuple[int | None, Part]]:
        """List the outermost parts, each with its number if it is a block."""
        between = [(None, loop.before) for loop in self.schedule if loop.before]
        first = [(None, part) for part in (self.embedding, *self.side_inputs)]
        return [*first, *enumerate(self.blocks), *between, (None, self.head)]


def _rank(parameter: Parameter) -> tuple[bool, bool]:
    """Put scales first and coefficients last. Exports' fingerprints depend on this order."""
    return not parameter.role.is_scale, parameter.role is Role.COEFFICIENTS
