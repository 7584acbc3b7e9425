"""Times work on a GPU as replays of CUDA graphs, so that no launch from Python is counted."""

import itertools
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any, NamedTuple

import torch

_ROUNDS, _REPLAYS = 5, 10


class Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    calls: Sequence[Callable[[], Any]]
    """Kept because they own the tensors that the graph reads."""


def capture(calls: Sequence[Callable[[], Any]]) -> Captured:
    for call in calls:
        call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in calls:
            call()
    return Captured(graph, calls)


def seconds(*rivals: Captured) -> list[float]:
    """For one call of each: the median over rounds in which they take turns."""
    rounds = [[_round(rival) for rival in rivals] for _ in range(_ROUNDS)]
    return [median(times) for times in zip(*rounds, strict=True)]


def _round(captured: Captured) -> float:
    event: Any = torch.cuda.Event
    marks = [event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    for mark in marks:
        captured.graph.replay()
        mark.record()
    torch.cuda.synchronize()
    milliseconds: float = median(a.elapsed_time(b) for a, b in itertools.pairwise(marks))
    return milliseconds / 1e3 / len(captured.calls)
