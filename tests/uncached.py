"""Models with each kind of cache, and their logits from a graph that has none."""

import dataclasses
import functools

import numpy as np
import onnx_ir as ir
import onnxruntime
from models import DENSE, LOOPED, WINDOWED

import lowering

SPECS = {
    "dense": DENSE,
    "windowed": WINDOWED,
    "some-windowed": dataclasses.replace(WINDOWED, block_count=3, windowed_blocks=(0, 2)),
    "looped": LOOPED,
    "three-loops": dataclasses.replace(LOOPED, loop_count=3, loop_window=300),
}
IDS = np.random.default_rng(0).integers(97, size=1150)


def text(start):
    """Tokens that differ from those of any other start, so that mixing up two caches shows."""
    return np.roll(IDS, -start)


@functools.cache
def plain_logits(spec, start=0):
    """From the builder's graph as it is, before any pass."""
    model = ir.to_proto(lowering.build(spec)).SerializeToString()
    ids = text(start)[None]
    inputs = {"attention_mask": np.ones_like(ids), "position_ids": np.arange(len(IDS))[None]}
    return onnxruntime.InferenceSession(model).run(None, {"input_ids": ids, **inputs})[0][0]
