"""The `cuda` target: onnxruntime's contrib ops and our own kernels, on its CUDA provider."""

from functools import partial

from lowering.ops.cache.in_place import CACHED_ATTENTION
from lowering.ops.catalog import CACHE_OPS, MODEL_OPS, ONNXRUNTIME_OPS
from lowering.ops.model.attention import ATTENTION, SPLIT_HEADS
from lowering.ops.model.linear import LINEAR
from lowering.passes.caches.add_caches import add_in_place_caches
from lowering.passes.caches.move_padding import move_padding_on_device
from lowering.passes.caches.trim_positions import trim_positions
from lowering.passes.contrib.join_attention_inputs import join_attention_inputs
from lowering.passes.contrib.use_contrib_ops import use_contrib_ops
from lowering.passes.fusions.fuse_gated_residual import fuse_gated_residual
from lowering.passes.fusions.fuse_loop_attention import fuse_loop_attention
from lowering.passes.fusions.fuse_loop_gate import fuse_loop_gate
from lowering.passes.rounding.center_keys import center_keys
from lowering.passes.rounding.narrow_activations import choose_activation_type, narrow_activations
from lowering.passes.weights.encode_weights import EVERY_TYPE, Encoding, encode_weights
from lowering.passes.weights.store_as_nbits import store_as_nbits
from lowering.targets.target import SPARE_SLOTS, Pass, Target


def _passes(encoding: Encoding) -> list[Pass]:
    return [
        fuse_loop_gate,
        fuse_gated_residual,
        partial(encode_weights, encoding=encoding, native=EVERY_TYPE, rotated=False),
        move_padding_on_device,
        # onnxruntime's attention keeps its cache in the type that it computes in.
        partial(add_in_place_caches, choose_type=choose_activation_type),
        fuse_loop_attention,
        partial(trim_positions, spare_slots=SPARE_SLOTS, padded_on_the_right=True),
        partial(store_as_nbits, contrib_ops=True, narrow=True),
        partial(use_contrib_ops, on_device=True),
        partial(join_attention_inputs, on_device=True),
        center_keys,
        narrow_activations,
    ]


_LEGAL = (MODEL_OPS | CACHE_OPS | ONNXRUNTIME_OPS) - {
    LINEAR,
    ATTENTION,
    SPLIT_HEADS,
    CACHED_ATTENTION,
}

CUDA = Target(
    provider="cuda",
    passes=_passes,
    legal_ops=_LEGAL,
    kept_ops=frozenset(op for op in _LEGAL if "cuda" in op.kernels),
    foreign_domains=frozenset({"com.microsoft"}),
    chunked_batches=False,
    exact_steps=False,
)
