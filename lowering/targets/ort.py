"""The `ort` target: onnxruntime's contrib ops, with no library of ours."""

from functools import partial

import onnx_ir as ir

from lowering.ops.cache.in_place import CACHED_ATTENTION
from lowering.ops.cache.loop_attention import LOOP_ATTENTION
from lowering.ops.catalog import CACHE_OPS, MODEL_OPS, ONNXRUNTIME_OPS
from lowering.ops.model.attention import ATTENTION, SPLIT_HEADS
from lowering.ops.model.linear import LINEAR
from lowering.passes.caches.add_caches import add_in_place_caches
from lowering.passes.caches.move_padding import move_padding
from lowering.passes.caches.trim_positions import trim_positions
from lowering.passes.contrib.join_attention_inputs import join_attention_inputs
from lowering.passes.contrib.use_contrib_ops import use_contrib_ops
from lowering.passes.fusions.fuse_gated_residual import fuse_gated_residual
from lowering.passes.fusions.fuse_loop_gate import fuse_loop_gate
from lowering.passes.weights.encode_weights import FLOAT32_OR_CODES, Encoding, encode_weights
from lowering.passes.weights.store_as_nbits import store_as_nbits
from lowering.targets.target import SPARE_SLOTS, Pass, Target


def _passes(encoding: Encoding) -> list[Pass]:
    return [
        fuse_loop_gate,
        fuse_gated_residual,
        partial(encode_weights, encoding=encoding, native=FLOAT32_OR_CODES, rotated=False),
        partial(move_padding, to_the_left=False),
        partial(add_in_place_caches, choose_type=lambda graph: ir.DataType.FLOAT),
        partial(trim_positions, spare_slots=SPARE_SLOTS, padded_on_the_right=True),
        partial(store_as_nbits, contrib_ops=True, narrow=False),
        partial(use_contrib_ops, on_device=False),
        partial(join_attention_inputs, on_device=False),
    ]


_REPLACED = {LINEAR, ATTENTION, SPLIT_HEADS, CACHED_ATTENTION, LOOP_ATTENTION}

ORT = Target(
    provider="cpu",
    passes=_passes,
    legal_ops=(MODEL_OPS | CACHE_OPS | ONNXRUNTIME_OPS) - _REPLACED,
    kept_ops=frozenset(),
    foreign_domains=frozenset({"com.microsoft"}),
    chunked_batches=False,
    exact_steps=False,
)
