"""Whole jobs as users run them: exporting, and writing a reply."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from operator import truediv
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

import psutil

import lowering
from lowering.storage.manifest import read_manifest
from lowering.text.chat import load_chat_template
from lowering.text.tokenizer import load_tokenizer
from lowering.tools.benchmarks.engines import THREADS, LlamaCpp
from lowering.tools.benchmarks.models import (
    GGUF_KINDS,
    LARGE,
    MEDIUM,
    PRECISIONS,
    SMALL,
    WIDE,
    Models,
)
from lowering.tools.measuring.memory import in_fresh_process
from lowering.tools.measuring.timing import Rates, medians

_EXPORT, _LOWERING = (Path(sys.executable).with_name(n) for n in ("export-onnx", "lowering"))
_REPLY_TOKENS = 200

TASKS = {
    "rewrite": """Rename the variable `stock` to `inventory` in this code, and show the whole code.

```python
def restock(stock, deliveries):
    for item, count in deliveries:
        if count <= 0:
            raise ValueError(f"a delivery of {item} must be positive")
        stock[item] = stock.get(item, 0) + count
    return stock


def sell(stock, prices, order):
    total = 0
    for item, count in order:
        if stock.get(item, 0) < count:
            raise LookupError(f"not enough {item} for this order")
        stock[item] -= count
        total += prices[item] * count
    return total


def running_low(stock, threshold=3):
    return sorted(item for item, count in stock.items() if count < threshold)
```""",
    "story": "Write a long story about a lighthouse keeper who finds a map.",
}
CHATS = {
    "explanation": "Explain how vaccines train the immune system.",
    "code": "Write a Python class for a priority queue, with a short example.",
    "story": TASKS["story"],
}


def exporting(models: Models, rounds: int) -> dict[str, Rates]:
    """Whole commands: seconds, and the most private memory."""
    out, commands = models.work / "timed", dict[str, Sequence[str | Path]]()
    for precision in PRECISIONS:
        options: list[str | Path] = ["-o", out, "--precision", precision]
        commands[f"lowering, {precision}"] = [_EXPORT, models.checkpoint(MEDIUM), *options]
        commands[f"genai, {precision}"] = models.genai_command(MEDIUM, precision, out)
        commands[f"wide, {precision}"] = [_EXPORT, models.checkpoint(WIDE), *options]
    samples: dict[str, list[Rates]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            samples[name].append(_watch(command))
            shutil.rmtree(out)
            os.sync()
    return {name: medians(taken) for name, taken in samples.items()}


def _watch(command: Sequence[str | Path]) -> Rates:
    start, private = perf_counter(), 0
    nothing = subprocess.DEVNULL
    process = psutil.Popen(command, stdin=nothing, stdout=nothing, stderr=nothing)
    while process.poll() is None:
        memory = process.memory_info()
        private = max(private, memory.rss - getattr(memory, "shared", 0))
        sleep(0.01)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return {"seconds": perf_counter() - start, "private": private}


def writing_text(models: Models, rounds: int) -> dict[str, dict[str, Rates]]:
    """Greedy replies, from the prompt's text to the reply's last token."""
    results = {}
    for precision in PRECISIONS:
        folder = models.ours(MEDIUM, precision)
        for task, prompt in TASKS.items():
            ways: dict[str, Callable[[], tuple[int, float]]] = {
                "speculating": partial(_our_reply, folder, prompt, True),
                "plain": partial(_our_reply, folder, prompt, False),
                "llama.cpp": partial(
                    _llama_reply, folder, models.gguf(MEDIUM, GGUF_KINDS[precision]), prompt
                ),
            }
            samples = [[in_fresh_process(way) for way in ways.values()] for _ in range(rounds)]
            results[f"{task}, {precision}"] = {
                way: {"tokens": taken[0][0], "rate": median(n / seconds for n, seconds in taken)}
                for way, taken in zip(ways, zip(*samples, strict=True), strict=True)
            }
        run: list[str | Path] = [_LOWERING, "run", folder, TASKS["rewrite"], "--max-new-tokens"]
        for name, count in (("first token", 1), ("whole reply", _REPLY_TOKENS)):
            seconds = median(_watch([*run, str(count)])["seconds"] for _ in range(rounds))
            results[f"rewrite, {precision}"][name] = {"seconds": seconds}
    return results


def drafting(models: Models, rounds: int) -> dict[str, Rates]:
    """Give tokens a second for the large model at int8, alone and with the small one at int4."""
    folder, draft, results = models.ours(LARGE, "int8"), models.ours(SMALL, "int4"), {}
    for task, prompt in CHATS.items():
        ways = {
            "plain": partial(_our_reply, folder, prompt, False),
            "drafted": partial(_our_reply, folder, prompt, True, draft),
        }
        samples = [
            {way: truediv(*in_fresh_process(reply)) for way, reply in ways.items()}
            for _ in range(rounds)
        ]
        results[task] = medians(samples)
    return results


def _our_reply(
    folder: Path, prompt: str, guess: bool, draft: Path | None = None
) -> tuple[int, float]:
    session = lowering.Session(folder, threads=THREADS, draft=draft)
    "".join(session.chat([{"role": "user", "content": "Hi"}], 2))
    start = perf_counter()
    reply = "".join(session.chat([{"role": "user", "content": prompt}], _REPLY_TOKENS, guess=guess))
    return len(session.tokenizer.encode(reply)), perf_counter() - start


def _llama_reply(folder: Path, file: Path, prompt: str) -> tuple[int, float]:
    """Only its decoding loop is used, with no sampler and no text, which flatters it a little."""
    template, ends = load_chat_template(folder), read_manifest(folder).end_tokens
    assert template is not None
    ids = load_tokenizer(folder).encode(template.render([{"role": "user", "content": prompt}]))
    engine = LlamaCpp(file, THREADS, len(ids) + _REPLY_TOKENS, flash=False)
    engine.feed([1, 2])
    engine.restart()
    start, count = perf_counter(), 0
    engine.feed(ids)
    while count < _REPLY_TOKENS and (token := engine.likeliest()) not in ends:
        engine.feed([token])
        count += 1
    return count, perf_counter() - start
