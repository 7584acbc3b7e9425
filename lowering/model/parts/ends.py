"""The two ends of a model: from tokens to the residual stream, and from there to logits."""

# ruff: noqa: RUF001 - the pictures are set with real signs and dashes

from collections.abc import Iterator
from dataclasses import dataclass

from onnx_ir import Value

from lowering.model.part import Label, Part, PartWriter
from lowering.model.parts.norm import Norm
from lowering.model.parts.projection import Projection
from lowering.ops.model.linear import EMBEDDING
from lowering.weights.roles import Parameter, Role


@dataclass(frozen=True)
class Embedding(Part):
    vocabulary_size: int
    width: int
    multiplier: float = 1

    def members(self) -> Iterator[Parameter]:
        shape = self.vocabulary_size, self.width
        yield Parameter("token_embedding.weight", shape, Role.EMBEDDING)

    def build(self, g: PartWriter, x: Value) -> Value:
        return g.times(g(EMBEDDING, x, *map(g.weight, self.members())), self.multiplier)

    @property
    def label(self) -> Label:
        detail = f"{self.vocabulary_size} tokens × {self.width}"
        return Label("Embedding", detail, ("vocabulary_size", "model_width"))

    def facts(self) -> Iterator[tuple[str, str]]:
        yield "width", str(self.width)
        if self.multiplier != 1:
            yield "multipliers", f"embedding {self.multiplier:g}"


@dataclass(frozen=True)
class Head(Part):
    norm: Norm
    vocabulary_size: int
    tied: bool = False
    """Whether its matrix is the embedding's."""
    multiplier: float = 1

    @property
    def projection(self) -> Projection:
        name = "token_embedding" if self.tied else "language_model_head"
        return Projection(name, Role.HEAD, self.norm.width, self.vocabulary_size)

    def members(self) -> Iterator[Part]:
        yield self.norm
        yield self.projection

    def build(self, g: PartWriter, x: Value) -> Value:
        return g.times(self.projection.build(g, self.norm.build(g, x)), self.multiplier)

    @property
    def label(self) -> Label:
        fields = "vocabulary_size", "model_width", "rms_norm_epsilon", "tied_embeddings"
        return Label("Head", f"{self.vocabulary_size} logits{', tied' * self.tied}", fields)

    def facts(self) -> Iterator[tuple[str, str]]:
        yield "vocabulary", f"{self.vocabulary_size}{', tied' * self.tied}"
        if self.multiplier != 1:
            yield "multipliers", f"logits {self.multiplier:g}"
