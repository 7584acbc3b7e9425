"""Bring the manifest of an earlier format up to date. The export's files are not changed."""

from typing import Any

from lowering.model.spec import Spec
from lowering.storage.interface import CacheRecord, Interface

_INPUTS = "input_ids", "attention_mask", "position_ids"


def from_format_1(manifest: dict[str, Any], spec: Spec) -> dict[str, Any]:
    """Add the interface, which format 1 left to be worked out from its target and its Spec.

    These are facts about release 0.1.0's graphs. They must not follow today's targets.
    """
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
        parameter_count=spec.parameter_count(),
        loop_count=spec.loop_count,
    )
    return manifest | {"format_version": 2, "interface": interface}
