"""The two ends of a model: from tokens to the residual stream, and from there to logits."""

# ruff: noqa: RUF001 - the pictures are set with real signs and dashes

from collections.abc import Iterator
from dataclasses import dataclass

from onnx_ir import Value

from lowering.model.part import Label, Part, PartWriter, present
from lowering.model.parts.norm import AnyNorm, Gain
from lowering.model.parts.projection import Projection
from lowering.ops.model.channels import SOFT_CAP
from lowering.ops.model.linear import EMBEDDING
from lowering.weights.roles import Parameter, Role


@dataclass(frozen=True)
class Embedding(Part):
    vocabulary_size: int
    width: int
    multiplier: float = 1
    name: str = "token_embedding"

    def members(self) -> Iterator[Parameter]:
        shape = self.vocabulary_size, self.width
        yield Parameter(f"{self.name}.weight", shape, Role.EMBEDDING)

    def build(self, g: PartWriter, x: Value) -> Value:
        return g.times(g(EMBEDDING, x, *map(g.weight, self.members())), self.multiplier)

    @property
    def label(self) -> Label:
        detail = f"{self.vocabulary_size} tokens × {self.width}"
        return Label("Embedding", detail, ("vocabulary_size", "model_width"))

    def facts(self) -> Iterator[tuple[str, str]]:
        if self.name != Embedding.name:
            return  # the part that holds it speaks for it
        yield "width", str(self.width)
        if self.multiplier != 1:
            yield "multipliers", f"embedding {self.multiplier:g}"


@dataclass(frozen=True)
class Head(Part):
    norm: AnyNorm
    vocabulary_size: int
    tied: bool = False
    """Whether its matrix is the embedding's."""
    multiplier: float = 1
    gain: Gain | None = None
    cap: float | None = None
    """A soft cap on the logits."""

    @property
    def projection(self) -> Projection:
        name = "token_embedding" if self.tied else "language_model_head"
        return Projection(name, Role.HEAD, self.norm.width, self.vocabulary_size)

    def members(self) -> Iterator[Part]:
        yield from present(self.norm, self.projection, self.gain)

    def build(self, g: PartWriter, x: Value) -> Value:
        logits = g.times(g.through(x, *self.members()), self.multiplier)
        return g(SOFT_CAP, logits, cap=float(self.cap)) if self.cap else logits

    @property
    def label(self) -> Label:
        fields = "vocabulary_size", "model_width", "rms_norm_epsilon", "tied_embeddings"
        return Label("Head", f"{self.vocabulary_size} logits{', tied' * self.tied}", fields)

    def facts(self) -> Iterator[tuple[str, str]]:
        yield "vocabulary", f"{self.vocabulary_size}{', tied' * self.tied}"
        if self.multiplier != 1:
            yield "multipliers", f"logits {self.multiplier:g}"
        if self.cap:
            yield "soft caps", f"logits {self.cap:g}"
