"""What each target supports. The pipeline asks these records, and never tests a name."""

from dataclasses import dataclass
from typing import Literal

from lowering.model.spec import Spec

TargetName = Literal["cpu", "cuda", "ort", "onnx"]
Provider = Literal["cpu", "cuda"]

CUDA_OPTIONS = {
    "use_tf32": "0",  # or float32 products would keep only 11 bits
    # Flash, memory-efficient or plain attention. cuDNN's builds a plan for each length of prompt.
    "sdpa_kernel": str(1 | 2 | 16),
}

SPARE_SLOTS = 16
"""A ring holds this many more than its window, so as many tokens can be taken back."""


@dataclass(frozen=True)
class Target:
    provider: Provider
    """The execution provider that it is made for. Every target also runs on the CPU's."""
    own_ops: bool
    """Whether our ops stay in the file, each with its body, for our kernels to run."""
    contrib_ops: bool
    """Whether it uses onnxruntime's own fused ops, whose attention takes padding on the right."""
    in_place_cache: bool
    """Caches of a fixed size, and logits only where they are wanted. Otherwise caches grow."""
    rings_from_loop: int | None
    """From this loop on, a window's cache is a ring, and not as long as the context."""
    weight_types: frozenset[str]
    """What its matrix products read without widening it first."""
    panels: bool
    """Whether our kernels do its products. They are as fast on any quantized layout."""

    @property
    def on_device(self) -> bool:
        """Whether it computes in its weights' type, and the host may see none of its tensors."""
        return self.provider != "cpu"

    @property
    def only_contrib_ops(self) -> bool:
        """Whether onnxruntime's own fused kernels do all the work, so that no body has to."""
        return self.contrib_ops and not self.own_ops

    def rings(self, spec: Spec) -> dict[int, int]:
        """The window of each cache that is a ring, by the cache's number."""
        if self.rings_from_loop is None:
            return {}
        first = self.rings_from_loop * spec.block_count
        return {i: window for i, window in enumerate(spec.windows()) if window and i >= first}


_EVERY_TYPE = frozenset({"float32", "float16", "bfloat16", "quantized"})

TARGETS: dict[TargetName, Target] = {
    "cpu": Target(
        provider="cpu",
        own_ops=True,
        contrib_ops=False,
        in_place_cache=True,
        rings_from_loop=0,
        weight_types=_EVERY_TYPE,
        panels=True,
    ),
    "cuda": Target(
        provider="cuda",
        own_ops=True,
        contrib_ops=True,
        in_place_cache=True,
        rings_from_loop=1,
        weight_types=_EVERY_TYPE,
        panels=False,
    ),
    "ort": Target(
        provider="cpu",
        own_ops=False,
        contrib_ops=True,
        in_place_cache=True,
        rings_from_loop=None,
        weight_types=frozenset({"float32", "quantized"}),
        panels=False,
    ),
    "onnx": Target(
        provider="cpu",
        own_ops=False,
        contrib_ops=False,
        in_place_cache=False,
        rings_from_loop=None,
        weight_types=frozenset({"float32", "quantized"}),
        panels=False,
    ),
}
