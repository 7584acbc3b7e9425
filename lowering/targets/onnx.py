"""The `onnx` target: standard ops alone, with caches that grow."""

from functools import partial

from lowering.ops.cache.in_place import APPEND_HEADS
from lowering.ops.catalog import MODEL_OPS
from lowering.ops.model.attention import SPLIT_HEADS
from lowering.ops.onnxruntime.nbits import BLOCK_EMBEDDING, FROM_NBITS
from lowering.passes.caches.add_caches import add_growing_caches
from lowering.passes.fusions.fuse_gated_residual import fuse_gated_residual
from lowering.passes.fusions.fuse_loop_gate import fuse_loop_gate
from lowering.passes.weights.encode_weights import FLOAT32_OR_CODES, Encoding, encode_weights
from lowering.passes.weights.store_as_nbits import store_as_nbits
from lowering.targets.target import Pass, Target


def _passes(encoding: Encoding) -> list[Pass]:
    return [
        fuse_loop_gate,
        fuse_gated_residual,
        partial(encode_weights, encoding=encoding, native=FLOAT32_OR_CODES, rotated=False),
        add_growing_caches,
        partial(store_as_nbits, contrib_ops=False, narrow=False),
    ]


ONNX = Target(
    provider="cpu",
    passes=_passes,
    legal_ops=MODEL_OPS - {SPLIT_HEADS} | {APPEND_HEADS, FROM_NBITS, BLOCK_EMBEDDING},
    kept_ops=frozenset(),
    foreign_domains=frozenset(),
    chunked_batches=True,
    exact_steps=False,
)
