"""A training step beside transformers: `python -m lowering.tools.benchmarks.training`."""

import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from statistics import median
from typing import NamedTuple

import numpy as np
import typer
from numpy.typing import NDArray

import lowering
from lowering.tools.measuring.memory import in_fresh_process, peak_memory

Step = Callable[[], float]
_LEARNING_RATE = 1e-5


class Round(NamedTuple):
    seconds: float
    processor_seconds: float
    peak_megabytes: float
    last_loss: float


def _ours(source: str, tokens: NDArray[np.int64], threads: int) -> Step:
    trainer = lowering.Trainer(source, _LEARNING_RATE, threads=threads)
    return lambda: trainer.step(tokens[:, :-1], tokens[:, 1:])


def _transformers(source: str, tokens: NDArray[np.int64], threads: int) -> Step:
    torch, transformers = import_module("torch"), import_module("transformers")
    torch.set_num_threads(threads)
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).train()
    adam = torch.optim.Adam(model.parameters(), _LEARNING_RATE, fused=True)  # its fastest form
    ids, targets = torch.from_numpy(tokens[:, :-1]), torch.from_numpy(tokens[:, 1:]).flatten()

    def step() -> float:
        loss = torch.nn.functional.cross_entropy(
            model(ids, use_cache=False).logits.flatten(0, 1), targets
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        adam.zero_grad()
        return float(loss.detach())

    return step


_ENGINES = {"lowering": _ours, "transformers": _transformers}


def _measure(engine: str, source: str, tokens: int, threads: int, steps: int) -> Round:
    batch = np.random.default_rng(0).integers(64, size=(1, tokens + 1))
    step = _ENGINES[engine](source, batch, threads)
    step()  # the first one allocates
    timings = []
    for _ in range(steps):
        start, processor_start = time.perf_counter(), time.process_time()
        loss = step()
        timings.append((time.perf_counter() - start, time.process_time() - processor_start))
    seconds, processor_seconds = map(median, zip(*timings, strict=True))
    return Round(seconds, processor_seconds, peak_memory() / 1e6, loss)


def main(
    source: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    tokens: int = 256,
    threads: int = 2,
    rounds: int = 3,
    steps: int = 5,
) -> None:
    """Print medians. The engines take turns, each time in a new process."""
    results: dict[str, list[Round]] = {engine: [] for engine in _ENGINES}
    for _ in range(rounds):
        for engine, done in results.items():
            done.append(in_fresh_process(partial(_measure, engine, source, tokens, threads, steps)))
    print("| Engine | Seconds a step | CPU seconds | Peak MB | Last loss |\n|---|---|---|---|---|")
    for engine, done in results.items():
        seconds, processor, peak, loss = map(median, zip(*done, strict=True))
        print(f"| {engine} | {seconds:.2f} | {processor:.2f} | {peak:,.0f} | {loss:.4f} |")


if __name__ == "__main__":
    typer.run(main)
