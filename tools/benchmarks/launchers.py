"""Our CUDA kernels on torch's tensors, through their plain C launchers. It needs no onnxruntime.

Each method takes an op's inputs and attributes, and works on torch's current stream.
"""

import ctypes
from ctypes import c_char_p, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_ONNX_TYPES = {torch.float32: 1, torch.float16: 10, torch.bfloat16: 16}


class _AttentionProblem(ctypes.Structure):
    """As in ops/kernels/cuda/launchers.h."""

    _fields_ = (
        ("type", c_int64),
        ("tensors", c_void_p * 11),
        ("sizes", c_int64 * 9),
    )


class Launchers:
    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library))

    def empty(self, like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Room for an output."""
        return like.new_empty(shape, dtype=dtype)

    def loop_gate(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        batch, tokens, _ = x.shape
        gate = self.empty(x, batch, tokens, len(bias))
        self._launch("LoopGate", x.dtype, x, weight, bias, gate, batch * tokens, *weight.shape)
        return gate

    def gated_residual(self, a: Tensor, b: Tensor, gate: Tensor) -> Tensor:
        output, head_width = self.empty(a, *a.shape), a.shape[2] // gate.shape[2]
        self._launch("GatedResidual", a.dtype, a, b, gate, output, gate.numel(), head_width)
        return output

    def loop_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        keys: Tensor,
        values: Tensor,
        last: Tensor | None,
        *first_loop: Tensor,
        window: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`first_loop` is its keys and values, and the gate's weight and bias, or nothing."""
        output = self.empty(query, *query.shape)
        tensors = query, key, value, keys, values, *(first_loop or [None] * 4), last, output
        batch, heads, slots, head_width = keys.shape
        sizes = batch, query.shape[1], key.shape[1], heads, query.shape[2] // key.shape[2]
        first_slots = first_loop[0].shape[2] if first_loop else 0
        problem = _AttentionProblem(
            _ONNX_TYPES[query.dtype],
            tuple(map(_argument, tensors)),
            (*sizes, head_width, slots, first_slots, window),
        )
        workspace_bytes = self._library.LoweringAttentionWorkspaceBytes
        workspace_bytes.restype = c_int64
        workspace = self.empty(query, workspace_bytes(ctypes.byref(problem)), dtype=torch.uint8)
        self._launch("Attention", ctypes.addressof(problem), workspace)
        return output, keys, values

    def _launch(self, kernel: str, *arguments: Any) -> None:
        launcher = getattr(self._library, f"Lowering{kernel}")
        launcher.restype = c_char_p
        on_gpu = any(isinstance(argument, Tensor) and argument.is_cuda for argument in arguments)
        stream = torch.cuda.current_stream().cuda_stream if on_gpu else None
        if error := launcher(*map(_argument, arguments), c_void_p(stream)):
            raise RuntimeError(f"{kernel}: {error.decode()}")


def _argument(value: Tensor | torch.dtype | int | None) -> c_void_p | c_int64:
    if isinstance(value, Tensor):
        assert value.is_contiguous()
        return c_void_p(value.data_ptr())
    if isinstance(value, torch.dtype):
        return c_int64(_ONNX_TYPES[value])
    return c_void_p() if value is None else c_int64(value)
