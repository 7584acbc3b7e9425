"""`lowering bench`."""

import json
from statistics import median
from time import perf_counter
from typing import Annotated

from typer import Option

from lowering.errors import LoweringError
from lowering.tools.commands.options import Folder, Provider, Threads

_DEFAULT_PROMPT = 512


def bench(
    folder: Folder,
    prompt_tokens: Annotated[
        list[int] | None,
        Option(
            min=1, show_default=str(_DEFAULT_PROMPT), help="A prompt's length. May be repeated."
        ),
    ] = None,
    steps: Annotated[int, Option(min=1, help="Single tokens to time after the prompt.")] = 32,
    batch: Annotated[int, Option(min=1, max=1024, help="Sequences run together.")] = 1,
    rounds: Annotated[int, Option(min=1, help="The figures are medians over these.")] = 3,
    as_json: Annotated[bool, Option("--json", help="Print JSON, not a table.")] = False,
    provider: Provider = None,
    threads: Threads = None,
) -> None:
    """Measure time to first token, tokens a second and peak memory."""
    from lowering.tools.measuring.memory import peak_memory
    from lowering.tools.measuring.timing import OurEngine, time_run

    start = perf_counter()
    engine = OurEngine(folder, threads, provider, batch)
    load_seconds, interface = perf_counter() - start, engine.session.interface
    steps = min(steps, interface.maximum_context // 2) if prompt_tokens is None else steps
    lengths = prompt_tokens or [min(_DEFAULT_PROMPT, interface.maximum_context - steps)]
    if max(lengths) + steps > interface.maximum_context:
        raise LoweringError(
            f"a prompt of {max(lengths)} and {steps} steps do not fit in the model's context of "
            f"{interface.maximum_context}"
        )

    time_run(engine, interface.vocabulary_size, 1, 1)  # brings the weights into memory
    runs = []
    for length in lengths:
        timings = [
            time_run(engine, interface.vocabulary_size, length, steps) for _ in range(rounds)
        ]
        first_token = median(timing.prompt_seconds for timing in timings)
        step = median(timing.step_seconds for timing in timings)
        runs.append(
            {
                "prompt_tokens": length,
                "time_to_first_token_seconds": first_token,
                "prompt_tokens_per_second": batch * length / first_token,
                "decode_tokens_per_second": batch / step,
            }
        )

    if as_json:
        report = {"load_seconds": load_seconds, "peak_memory_bytes": peak_memory(), "runs": runs}
        print(json.dumps({"batch": batch, "steps": steps, **report}, indent=2))
        return
    print(f"{'prompt':>8}{'first token':>14}{'prompt tokens/s':>18}{'decode tokens/s':>18}")
    for run in runs:
        print("{:>8}{:>12.3f} s{:>18.1f}{:>18.1f}".format(*run.values()))
    print(f"loaded in {load_seconds:.2f} s; peak memory {peak_memory() / 1e6:.0f} MB")
