"""Timing one engine on a prompt and the steps after it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from time import perf_counter, process_time
from typing import Protocol

import numpy as np

import lowering
from lowering.runtime.sequence import grouped_sequences, next_logits

Rates = dict[str, float]


class Engine(Protocol):
    def restart(self) -> None:
        """Forget the tokens so far."""

    def feed(self, ids: list[int]) -> None:
        """Append tokens, and compute the last one's logits."""


class OurEngine:
    def __init__(
        self, folder: Path, threads: int | None, provider: str | None = None, rows: int = 1
    ) -> None:
        self.session, self._rows = lowering.Session(folder, provider, threads), rows
        self.restart()

    def restart(self) -> None:
        self._groups = list(grouped_sequences(self.session.engine, [1] * self._rows, 0))

    def feed(self, ids: list[int]) -> None:
        row = np.array(ids)
        for _, sequences in self._groups:
            next_logits(sequences, [row] * len(sequences))


@dataclass(frozen=True)
class Timing:
    prompt_seconds: float
    step_seconds: float
    """The mean of the steps."""
    busy_threads: float
    """Processor time over wall time."""


def time_run(engine: Engine, vocabulary_size: int, prompt_tokens: int, steps: int) -> Timing:
    ids = np.random.default_rng(0).integers(vocabulary_size, size=prompt_tokens + steps).tolist()
    engine.restart()
    processor, start = process_time(), perf_counter()
    engine.feed(ids[:prompt_tokens])
    prompted = perf_counter()
    for token in ids[prompt_tokens:]:
        engine.feed([token])
    end = perf_counter()
    busy = (process_time() - processor) / (end - start)
    return Timing(prompted - start, (end - prompted) / steps, busy)


def medians(samples: list[Rates]) -> Rates:
    return {key: median(sample[key] for sample in samples) for key in samples[0]}


def peers(results: Mapping[str, Rates]) -> dict[str, Rates]:
    return {name: rates for name, rates in results.items() if "lowering" not in name}


def best_peer(results: Mapping[str, Rates], measure: str) -> tuple[str, float]:
    rates = {name: peer[measure] for name, peer in peers(results).items()}
    return max(rates.items(), key=lambda entry: entry[1])
