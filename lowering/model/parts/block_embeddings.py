"""An embedding for each block, which that block lets into the stream through a gate."""

from collections.abc import Iterator
from dataclasses import dataclass

from onnx_ir import Value

from lowering.model.part import Label, Part, PartWriter
from lowering.model.parts.ends import Embedding
from lowering.model.parts.norm import Norm
from lowering.model.parts.projection import Projection
from lowering.ops.model.channels import CHANNELS
from lowering.ops.model.rowwise import GEGLU
from lowering.weights.roles import Role


@dataclass(frozen=True)
class BlockEmbeddings(Part):
    """All the blocks' side by side. Each mixes a table's row with the token's main embedding."""

    vocabulary_size: int
    model_width: int
    width: int
    """Of each block's."""
    block_count: int
    epsilon: float

    def pieces(self) -> tuple[Embedding, Projection, Norm]:
        name, total = "block_embeddings", self.block_count * self.width
        return (
            Embedding(self.vocabulary_size, total, self.width**0.5, f"{name}.table"),
            Projection(f"{name}.projection", Role.SIDE_INPUT, self.model_width, total),
            Norm(f"{name}.norm", self.width, self.epsilon),
        )

    def members(self) -> Iterator[Part]:
        yield from self.pieces()

    def build(self, g: PartWriter, x: Value) -> Value:
        table, projection, norm = self.pieces()
        projected = norm.build(g, g.times(projection.build(g, x), self.model_width**-0.5))
        return g.times(g("Add", projected, table.build(g, g.ids)), 2**-0.5)

    @property
    def label(self) -> Label:
        detail = f"{self.width} for each block"
        return Label("Block embeddings", detail, ("vocabulary_size", "block_count"))


@dataclass(frozen=True)
class BlockEmbeddingGate(Part):
    embeddings: BlockEmbeddings
    block: int

    def projections(self) -> tuple[Projection, Projection]:
        width, own = self.embeddings.model_width, self.embeddings.width
        return (
            Projection("block_embedding.gate", Role.SIDE_INPUT, width, own),
            Projection("block_embedding.output", Role.SIDE_INPUT, own, width),
        )

    def members(self) -> Iterator[Part]:
        yield from self.projections()

    def build(self, g: PartWriter, x: Value) -> Value:
        (gate, output), width = self.projections(), self.embeddings.width
        start = self.block * width
        own = g(CHANNELS, *g.kept[self.embeddings], start=start, stop=start + width)
        return output.build(g, g(GEGLU, gate.build(g, x), own))

    @property
    def label(self) -> Label:
        return Label("Own embedding", f"gated, {self.embeddings.width} wide, plus residual")

    def facts(self) -> Iterator[tuple[str, str]]:
        yield "width", f"each block's embedding {self.embeddings.width}"
