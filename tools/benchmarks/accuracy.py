"""How far each precision is from float32 transformers, beside llama.cpp on the same tokens."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any
from unittest import mock

import numpy as np
import typer
from numpy.typing import NDArray

import lowering
from lowering.choices import Precision, TargetName
from lowering.ops.library import instruction_sets
from lowering.storage.manifest import WEIGHTS_FILE, read_manifest
from lowering.tools.verify.quality import log_softmax

TEXT = '''The ferry to the island runs twice a day in summer, and only when the weather allows in
winter. Most of its passengers are people who work on the mainland, and they have long since stopped
looking at the view. When the old engine failed last March, the council found that nobody had made
its parts for thirty years. A retired machinist offered to turn a new shaft in his garage, and for
six weeks the children went to school in a fishing boat. Afterwards the harbour master decided to
keep a proper record of every crossing, so that the next repair could be planned before it was
needed. She asked her nephew to write a small program that would tell her how many hours the engine
had run in each month, and which days had been lost to storms.

```python
import csv
from collections import defaultdict
from dataclasses import dataclass
from datetime import date


@dataclass(frozen=True)
class Crossing:
    day: date
    minutes: int
    cancelled: bool


def read_crossings(path: str) -> list[Crossing]:
    """Read the log, skipping rows that have no date."""
    with open(path, newline="") as file:
        return [
            Crossing(date.fromisoformat(row["day"]), int(row["minutes"]), row["status"] != "ok")
            for row in csv.DictReader(file)
            if row["day"]
        ]


def hours_by_month(crossings: list[Crossing]) -> dict[tuple[int, int], float]:
    totals = defaultdict(float)
    for crossing in crossings:
        if not crossing.cancelled:
            totals[crossing.day.year, crossing.day.month] += crossing.minutes / 60
    return dict(sorted(totals.items()))
```
'''

CHAT = """<|im_start|>user
Why does bread dough rise more slowly in the fridge? Also, my C function for averaging the oven's
temperature readings crashes when the sensor is unplugged. Can you fix it?<|im_end|>
<|im_start|>assistant
Yeast turns sugar into carbon dioxide and alcohol, and the enzymes that do this work more slowly in
the cold. At 4 degrees Celsius a dough may need 12 to 18 hours to double, against about 90 minutes
on a warm counter. Bacteria are slowed less than the yeast, so the loaf gains acids and tastes
richer. Many bakers shape their loaves in the evening for that reason, and bake them at dawn.

An unplugged sensor gives no readings, so your function divides by zero. Check the count first, and
let the caller decide what to do about a missing value:

```c
#include <stdbool.h>
#include <stddef.h>

bool average_temperature(const int *readings, size_t count, double *result) {
    if (readings == NULL || count == 0) {
        return false;
    }
    long total = 0;
    for (size_t i = 0; i < count; i++) {
        total += readings[i];
    }
    *result = (double)total / count;
    return true;
}
```

To see how often it happens, count the empty batches in your database:

```sql
SELECT oven_id, COUNT(*) AS failures
FROM batches
WHERE reading_count = 0 AND started_at >= '2024-01-01'
GROUP BY oven_id
ORDER BY failures DESC;
```

If one oven stands out, its cable is probably loose.<|im_end|>
"""

Logits = NDArray[np.float32]
_Row = tuple[str, str, int, list[Logits]]
"""The engine, its path, the bytes of its weights, and each text's logits."""
_EXPORTS: dict[str, tuple[TargetName, Precision, bool]] = {
    "keep": ("cpu", "keep", False),
    "int8": ("cpu", "int8", False),
    "int4": ("cpu", "int4", False),
    "int4-calibrated": ("cpu", "int4", True),
    "ort-int8": ("ort", "int8", False),
    "ort-int4": ("ort", "int4", False),
}


def mean_kl(reference: NDArray[Any], logits: NDArray[Any]) -> float:
    """KL(reference || logits) in nats, averaged over positions. Both are [..., vocabulary]."""
    expected, actual = log_softmax(reference), log_softmax(logits)
    return float((np.exp(expected) * (expected - actual)).sum(axis=-1).mean())


def reference_logits(checkpoint: Path, texts: list[str]) -> list[tuple[list[int], Logits]]:
    """Each text's ids, and their logits [tokens, vocabulary] from transformers in float32."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    with torch.no_grad():
        prompts = [tokenizer.encode(text) for text in texts]
        return [(ids, model(torch.tensor([ids])).logits[0].numpy()) for ids in prompts]


def path_logits(
    folder: Path, prompts: list[list[int]], threads: int | None
) -> Iterator[tuple[str, list[Logits]]]:
    """Each way that an export can compute the prompts' logits here. They round differently."""
    own_kernels = read_manifest(folder).target == "cpu"
    for name in instruction_sets() if own_kernels else [""]:
        with mock.patch.dict(os.environ, {"LOWERING_INSTRUCTION_SET": name} if name else {}):
            session = lowering.Session(folder, threads=threads)
        yield f"{name} prompt".strip(), [session.logits([ids])[0] for ids in prompts]
        yield f"{name} steps".strip(), [_in_steps(session, ids) for ids in prompts]


def _in_steps(session: lowering.Session, ids: list[int]) -> Logits:
    sequence = session.sequence()
    return np.stack([sequence.feed([token]) for token in ids])


def _ours(
    checkpoint: Path, names: list[str], prompts: list[list[int]], scratch: Path, threads: int | None
) -> Iterator[_Row]:
    for name in names:
        target, precision, calibrate = _EXPORTS[name]
        folder = lowering.export(checkpoint, scratch / name, target, precision, calibrate=calibrate)
        size = (folder / WEIGHTS_FILE).stat().st_size
        for path, logits in path_logits(folder, prompts, threads):
            yield f"lowering, {name}", path, size, logits


def _gguf_files(checkpoint: Path, scratch: Path) -> Iterator[Path]:
    from lowering.tools.benchmarks.gguf_files import quantize_gguf, write_gguf

    write_gguf(checkpoint, widest := scratch / "BF16.gguf")
    yield widest
    for kind in ("Q8_0", "Q4_0"):
        quantize_gguf(widest, file := scratch / f"{kind}.gguf", kind)
        yield file


def _llama_cpp(
    files: Iterable[Path], prompts: list[list[int]], threads: int | None
) -> Iterator[_Row]:
    longest = max(map(len, prompts))
    for file in files:
        import llama_cpp

        model = llama_cpp.Llama(
            str(file),
            n_ctx=longest,
            n_batch=longest,
            logits_all=True,
            n_threads_batch=threads,
            verbose=False,
        )
        logits = []
        for ids in prompts:
            model.reset()
            model.eval(ids)
            logits.append(model.scores[: len(ids)].copy())
        model.close()
        yield f"llama.cpp, {file.stem}", "prompt", file.stat().st_size, logits


def main(
    source: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    threads: int | None = None,
    llama_cpp: bool = True,
    export: Annotated[
        list[str] | None, typer.Option(help=f"Of {', '.join(_EXPORTS)}. By default, all.")
    ] = None,
    gguf: Annotated[list[Path] | None, typer.Option(help="One more file for llama.cpp.")] = None,
) -> None:
    """Print a table for SOURCE, a Hugging Face folder or hub id, with a row for each path."""
    from huggingface_hub import snapshot_download

    if unknown := set(export or ()) - set(_EXPORTS):
        raise typer.BadParameter(f"there is no export {', '.join(sorted(unknown))}")
    checkpoint = Path(source)
    if not checkpoint.is_dir():
        checkpoint = Path(snapshot_download(source, allow_patterns=["*.json", "*.safetensors"]))
    references = reference_logits(checkpoint, [TEXT, CHAT])
    prompts = [ids for ids, _ in references]
    text_count, chat_count = map(len, prompts)
    print(f"| Engine | Path | MB | KL, text ({text_count} tokens) | KL, chat ({chat_count}) |")
    print("|---|---|---|---|---|")
    with TemporaryDirectory() as scratch:
        ours = _ours(checkpoint, export or [*_EXPORTS], prompts, Path(scratch), threads)
        files = chain(_gguf_files(checkpoint, Path(scratch)) if llama_cpp else (), gguf or ())
        for name, path, size, results in chain(ours, _llama_cpp(files, prompts, threads)):
            pairs = zip(references, results, strict=True)
            cells = [f"{mean_kl(expected, logits):.2e}" for (_, expected), logits in pairs]
            print(f"| {name} | {path} | {size / 1e6:.1f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
