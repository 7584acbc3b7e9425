"""The `cpu` target: our own kernels on onnxruntime's CPU provider."""

from functools import partial

from lowering.ops.cache.in_place import CACHED_ATTENTION
from lowering.ops.cache.loop_attention import LOOP_ATTENTION
from lowering.ops.catalog import CACHE_OPS, CPU_OPS, MODEL_OPS
from lowering.ops.model.attention import ATTENTION, SPLIT_HEADS
from lowering.ops.model.linear import EMBEDDING, LINEAR
from lowering.ops.model.positions import LAST_POSITIONS
from lowering.passes.caches.add_caches import add_in_place_caches
from lowering.passes.caches.choose_cache_type import choose_cache_type
from lowering.passes.caches.choose_rounded_caches import choose_rounded_caches
from lowering.passes.caches.move_padding import move_padding
from lowering.passes.caches.pack_sequences import pack_sequences
from lowering.passes.caches.round_caches import round_caches
from lowering.passes.caches.trim_positions import trim_positions
from lowering.passes.fusions.fuse_gated_residual import fuse_gated_residual
from lowering.passes.fusions.fuse_loop_gate import fuse_loop_gate
from lowering.passes.fusions.fuse_normed_products import fuse_normed_products
from lowering.passes.fusions.fuse_residuals import fuse_residuals
from lowering.passes.fusions.join_loops import join_loops
from lowering.passes.rounding.pad_rotary_table import pad_rotary_table
from lowering.passes.weights.encode_weights import EVERY_TYPE, Encoding, encode_weights
from lowering.passes.weights.pack_panels import pack_panels
from lowering.targets.target import SPARE_SLOTS, Pass, Target


def _passes(encoding: Encoding) -> list[Pass]:
    return [
        fuse_loop_gate,
        fuse_gated_residual,
        *([choose_rounded_caches] if encoding.precision in ("int8", "int4") else []),
        partial(encode_weights, encoding=encoding, native=EVERY_TYPE, rotated=True),
        partial(move_padding, to_the_left=True),
        partial(add_in_place_caches, choose_type=choose_cache_type),
        partial(trim_positions, spare_slots=SPARE_SLOTS, padded_on_the_right=False),
        partial(pack_sequences, spare_slots=SPARE_SLOTS),
        join_loops,
        round_caches,
        pack_panels,
        fuse_normed_products,
        fuse_residuals,
        pad_rotary_table,
    ]


_REPLACED = {LINEAR, EMBEDDING, SPLIT_HEADS, ATTENTION, CACHED_ATTENTION, LAST_POSITIONS}
_LEGAL = (MODEL_OPS | CACHE_OPS | CPU_OPS) - _REPLACED - {LOOP_ATTENTION}

CPU = Target(
    provider="cpu",
    passes=_passes,
    legal_ops=_LEGAL,
    kept_ops=_LEGAL,
    foreign_domains=frozenset(),
    chunked_batches=True,
    exact_steps=True,
)
