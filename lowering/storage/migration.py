"""Bring the manifest of an earlier format up to date. The export's files are not changed."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from lowering.errors import refuse
from lowering.passes.checks.settings import Settings
from lowering.passes.checks.validate_heads import validate_heads
from lowering.passes.checks.validate_sizes import validate_sizes
from lowering.passes.checks.validate_windows import validate_windows
from lowering.storage.interface import CacheRecord, Interface

_INPUTS = "input_ids", "attention_mask", "position_ids"


@dataclass(frozen=True, kw_only=True)
class _Format1Spec:
    """The fields of format 1's Spec that its interface follows from."""

    vocabulary_size: int
    maximum_context: int
    model_width: int
    query_head_count: int
    key_value_head_count: int
    block_count: int
    feed_forward_width: int
    sliding_window: int | None = None
    windowed_blocks: tuple[int, ...] | None = None
    head_width: int | None = None
    loop_count: int = 1
    loop_window: int | None = None
    tied_embeddings: bool = False

    @property
    def width_per_head(self) -> int:
        return self.head_width or self.model_width // self.query_head_count

    def windows(self) -> list[int | None]:
        blocks = range(self.block_count)
        sliding = blocks if self.windowed_blocks is None else self.windowed_blocks
        windows = [self.sliding_window if block in sliding else None for block in blocks]
        windows += [self.loop_window] * (self.loop_count - 1) * self.block_count
        return [window if window and window < self.maximum_context else None for window in windows]

    def matrix_values(self) -> int:
        """Count the values of the matrices, which are all that matters of the model's size."""
        heads = 2 * (self.query_head_count + self.key_value_head_count) * self.width_per_head
        ends = self.vocabulary_size * (1 if self.tied_embeddings else 2)
        return self.model_width * (self.block_count * (heads + 3 * self.feed_forward_width) + ends)


class _Format1(BaseModel, defer_build=True):
    spec: _Format1Spec


def from_format_1(origin: str, manifest: dict[str, Any]) -> dict[str, Any]:
    """Add the interface, which format 1 left to be worked out from its target and its Spec.

    These are facts about release 0.1.0's graphs. They must not follow today's targets.
    """
    spec = _Format1.model_validate(manifest).spec
    values = Settings(vars(spec), {})
    faults = [*validate_sizes(values), *validate_heads(values), *validate_windows(values, "exact")]
    refuse(origin, faults)
    target = manifest.get("target")
    first_ring = {"cpu": 0, "cuda": spec.block_count}.get(str(target))
    caches = [
        CacheRecord(
            number=number,
            heads=spec.key_value_head_count,
            head_width=spec.width_per_head,
            ring_window=window if first_ring is not None and number >= first_ring else None,
        )
        for number, window in enumerate(spec.windows())
    ]
    interface = Interface(
        provider="cuda" if target == "cuda" else "cpu",
        own_ops=target in ("cpu", "cuda"),
        inputs=_INPUTS if target == "onnx" else (*_INPUTS, "logit_count", "tokens_to_follow"),
        caches=tuple(caches),
        fixed_size_caches=target != "onnx",
        spare_slots=16,
        chunked_batches=target in ("cpu", "onnx"),
        # At other widths, a token's rotary angles depended on how many tokens came with it.
        exact_steps=target == "cpu" and spec.width_per_head % 8 == 0,
        vocabulary_size=spec.vocabulary_size,
        maximum_context=spec.maximum_context,
        parameter_count=spec.matrix_values(),
        loop_count=spec.loop_count,
    )
    return manifest | {"format_version": 2, "interface": interface}
