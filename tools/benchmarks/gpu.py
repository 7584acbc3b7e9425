"""The CUDA kernels at the 40B shapes, beside PyTorch and the card's own copy.

Usage: python -m lowering.tools.benchmarks.gpu LIBRARY
"""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lowering.tools.benchmarks.gpu_peers import Step, by_groups, by_heads, composed
from lowering.tools.benchmarks.launchers import Launchers

QUERY_HEADS, HEADS, HEAD_WIDTH, WINDOW = 40, 8, 128, 64

# Calls take turns over at least this many bytes, as a model's layers do, so no cache holds them.
_SWEPT_BYTES = 1 << 28
_BACKENDS = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


def seconds(calls: Sequence[Callable[[], Any]]) -> float:
    """For one call: the median over replays of a graph that holds them all."""
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    event: Any = torch.cuda.Event
    marks = [event(enable_timing=True) for _ in range(31)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    milliseconds: float = median(a.elapsed_time(b) for a, b in itertools.pairwise(marks))
    return milliseconds / 1e3 / len(calls)


def random_step(batch: int, context: int, device: str, queries: int = 1) -> Step:
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    cache, ring = ((batch, HEADS, slots, HEAD_WIDTH) for slots in (context, WINDOW))
    return Step(
        # Sharp enough that a few keys decide each result, so that losing any part of them shows.
        query=4 * normal(batch, queries, QUERY_HEADS * HEAD_WIDTH),
        key=normal(batch, queries, HEADS * HEAD_WIDTH),
        value=normal(batch, queries, HEADS * HEAD_WIDTH),
        keys=normal(ring),
        values=normal(ring),
        last=torch.full([batch], context - 1, dtype=torch.int32, device=device),
        first_keys=normal(cache),
        first_values=normal(cache),
        gate_weight=normal(QUERY_HEADS, HEAD_WIDTH) / (4 * HEAD_WIDTH**0.5),
        gate_bias=normal(QUERY_HEADS),
    )


def copy_bandwidth(device: str, size: int = 1 << 30) -> float:
    """Bytes read and written in a second."""
    source = torch.randint(256, [size], dtype=torch.uint8, device=device)
    return 2 * size / seconds([partial(torch.empty_like(source).copy_, source)] * 4)


def decoding(ours: Launchers, batch: int, context: int, bandwidth: float, device: str) -> str:
    read = 2 * batch * HEADS * (context + WINDOW) * HEAD_WIDTH * torch.bfloat16.itemsize
    steps = [random_step(batch, context, device) for _ in range(max(_SWEPT_BYTES // read, 2))]
    calls = [partial(ours.loop_attention, *step, window=WINDOW) for step in steps]
    our_time = seconds(calls)
    peer_time, peer = min(_peers(steps, (context - 1) % WINDOW, calls[0]()[0]))
    return (
        f"| {batch} | {context} | {our_time * 1e6:.1f} | {peer_time * 1e6:.1f} ({peer}) "
        f"| {peer_time / our_time:.2f}x | {read / our_time / bandwidth:.0%} |"
    )


def _peers(steps: list[Step], slot: int, our_result: Tensor) -> Iterator[tuple[float, str]]:
    """The time of each composition that PyTorch can run here."""
    compiler: Any = torch.compiler
    for attend, backend, compiled in itertools.product(
        (by_heads, by_groups), (None, *_BACKENDS), (False, True)
    ):
        name = (
            f"{attend.__name__}, {backend.name if backend else 'default'}{', compiled' * compiled}"
        )
        compiler.reset()
        run = torch.compile(composed, dynamic=False) if compiled else composed
        try:
            with sdpa_kernel(backend) if backend else nullcontext():
                result = run(attend, steps[0], slot)
                time = seconds([partial(run, attend, step, slot) for step in steps])
        except RuntimeError as error:
            print(f"{name} does not run: {str(error).splitlines()[0]}", file=sys.stderr)
            continue
        # Two bfloat16 computations of one result.
        torch.testing.assert_close(result, our_result, rtol=2**-6, atol=2**-5)
        yield time, name


def prompt(ours: Launchers, queries: int, context: int, device: str) -> str:
    step = random_step(1, context, device, queries)
    time = seconds([partial(ours.loop_attention, *step, window=WINDOW)] * 4)
    operations = 4 * QUERY_HEADS * HEAD_WIDTH * queries * (context - (queries - 1) / 2 + WINDOW)
    return f"| {queries} | {context} | {time * 1e6:.0f} | {operations / time / 1e12:.0f} |"


def gate_and_blend(
    ours: Launchers, tokens: int, dtype: torch.dtype, bandwidth: float, device: str
) -> str:
    normal = partial(torch.randn, dtype=dtype, device=device)
    a, b = normal(2, 1, tokens, QUERY_HEADS * HEAD_WIDTH)
    weight, bias = normal(QUERY_HEADS, HEAD_WIDTH) / HEAD_WIDTH**0.5, normal(QUERY_HEADS)
    gate = ours.loop_gate(a, weight, bias)
    gate_rate = (a.nbytes + gate.nbytes) / seconds([partial(ours.loop_gate, a, weight, bias)] * 4)
    blend_rate = (3 * a.nbytes + gate.nbytes) / seconds(
        [partial(ours.gated_residual, a, b, gate)] * 4
    )
    return f"| {dtype} | {gate_rate / bandwidth:.0%} | {blend_rate / bandwidth:.0%} |"


def _table(*headings: str) -> None:
    print("\n|", " | ".join(headings), "|\n" + "|---" * len(headings) + "|")


def main(library: str) -> None:
    ours, bandwidth = Launchers(Path(library)), copy_bandwidth("cuda")
    print(f"{torch.cuda.get_device_name()} copies {bandwidth / 1e12:.2f} TB/s, read and written.")
    _table("Type", "LoopGate, of the copy", "GatedResidual, of the copy")
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        print(gate_and_blend(ours, 1 << 16, dtype, bandwidth, "cuda"), flush=True)
    _table("Queries", "Context", "LoopAttention, µs", "TFLOP/s")
    for queries, context in ((2048, 2048), (2048, 32768)):
        print(prompt(ours, queries, context, "cuda"), flush=True)
    _table("Batch", "Context", "LoopAttention, µs", "PyTorch's best, µs", "Ratio", "Of the copy")
    for batch, context in ((1, 512), (1, 4096), (8, 32768)):
        print(decoding(ours, batch, context, bandwidth, "cuda"), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
