"""The CUDA kernels at the 40B shapes, beside PyTorch and the card's own copy.

Usage: python -m lowering.tools.benchmarks.gpu LIBRARY
"""

import itertools
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from lowering.tools.benchmarks.gpu_clock import Captured, capture, seconds
from lowering.tools.benchmarks.gpu_peers import (
    BACKENDS,
    Step,
    backends_run_by,
    by_groups,
    by_heads,
    composition,
)
from lowering.tools.benchmarks.launchers import Launchers

QUERY_HEADS, HEADS, HEAD_WIDTH, WINDOW = 40, 8, 128, 64

# Calls take turns over at least this many bytes, as a model's layers do, so no cache holds them.
_SWEPT_BYTES = 1 << 28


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
    """Give the bytes read and written in a second, by the copy engine or else by a kernel."""
    source, copy = torch.randn(2, size // 4, device=device)
    ways: list[Callable[[], Tensor]] = [
        partial(copy.copy_, source),
        partial(torch.neg, source, out=copy),
    ]
    return 2 * size / min(seconds(*(capture([way] * 4) for way in ways)))


def decoding(ours: Launchers, batch: int, context: int, bandwidth: float, device: str) -> str:
    read = 2 * batch * HEADS * (context + WINDOW) * HEAD_WIDTH * torch.bfloat16.itemsize
    steps = [random_step(batch, context, device) for _ in range(max(_SWEPT_BYTES // read, 2))]
    calls = [partial(ours.loop_attention, *step, window=WINDOW) for step in steps]
    peers = dict(_peers(steps, (context - 1) % WINDOW, calls[0]()[0]))
    our_time, *peer_times = seconds(capture(calls), *peers.values())
    peer_time, peer = min(zip(peer_times, peers, strict=True))
    return (
        f"| {batch} | {context} | {our_time * 1e6:.1f} | {peer_time * 1e6:.1f} ({peer}) "
        f"| {peer_time / our_time:.2f}x | {read / our_time / bandwidth:.0%} |"
    )


def _peers(steps: list[Step], slot: int, our_result: Tensor) -> Iterator[tuple[str, Captured]]:
    """Each composition that PyTorch can run here."""
    for attend, backend, compiled in itertools.product(
        (by_heads, by_groups), BACKENDS, (False, True)
    ):
        name = f"{attend.__name__}, {backend}{', compiled' * compiled}"
        try:
            with composition(backend, compiled) as run:
                calls = [partial(run, attend, step, slot) for step in steps]
                result, ran, captured = calls[0](), backends_run_by(calls[0]), capture(calls)
        except RuntimeError as error:
            print(f"{name} does not run: {str(error).splitlines()[0]}", file=sys.stderr)
            continue
        assert ran == {backend}, f"{name} ran on {ran}"
        # Two bfloat16 computations of one result.
        torch.testing.assert_close(result, our_result, rtol=2**-6, atol=2**-5)
        yield name, captured


def prompt(ours: Launchers, queries: int, context: int, device: str) -> str:
    step = random_step(1, context, device, queries)
    (time,) = seconds(capture([partial(ours.loop_attention, *step, window=WINDOW)] * 4))
    operations = 4 * QUERY_HEADS * HEAD_WIDTH * queries * (context - (queries - 1) / 2 + WINDOW)
    return f"| {queries} | {context} | {time * 1e6:.0f} | {operations / time / 1e12:.0f} |"


def gate_and_blend(
    ours: Launchers, tokens: int, dtype: torch.dtype, bandwidth: float, device: str
) -> str:
    normal = partial(torch.randn, dtype=dtype, device=device)
    a, b = normal(2, 1, tokens, QUERY_HEADS * HEAD_WIDTH)
    weight, bias = normal(QUERY_HEADS, HEAD_WIDTH) / HEAD_WIDTH**0.5, normal(QUERY_HEADS)
    gate = ours.loop_gate(a, weight, bias)
    gate_time, blend_time = seconds(
        capture([partial(ours.loop_gate, a, weight, bias)] * 4),
        capture([partial(ours.gated_residual, a, b, gate)] * 4),
    )
    gate_rate = (a.nbytes + gate.nbytes) / gate_time
    blend_rate = (3 * a.nbytes + gate.nbytes) / blend_time
    return f"| {dtype} | {gate_rate / bandwidth:.0%} | {blend_rate / bandwidth:.0%} |"


def _table(*headings: str) -> None:
    print("\n|", " | ".join(headings), "|\n" + "|---" * len(headings) + "|")


def main(library: str) -> None:
    warnings.simplefilter("ignore", UserWarning)  # PyTorch's reasons for each backend it leaves out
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
