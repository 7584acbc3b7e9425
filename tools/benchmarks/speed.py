"""Prompts and steps, beside the peers."""

import sys
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from timeit import timeit
from typing import Any

import lowering
from lowering.choices import Precision
from lowering.runtime.sequence import Sequence
from lowering.tools.benchmarks import limits
from lowering.tools.benchmarks.engines import STEPS, THREADS, Run
from lowering.tools.benchmarks.models import (
    GGUF_KINDS,
    LARGE,
    LOOPED,
    MEDIUM,
    PRECISIONS,
    SMALL,
    WIDE,
    WINDOWED,
    Models,
)
from lowering.tools.measuring.memory import in_fresh_process
from lowering.tools.measuring.timing import Rates, best_peer, medians

_REPEATS = 5  # of a measure that takes a fraction of a second


def interleaved(runs: Mapping[str, Run], rounds: int, alike: bool = True) -> dict[str, Rates]:
    """Give medians over rounds. Among runs of one model, a peer that is far behind gets one."""
    samples: dict[str, list[Rates]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            if (
                alike
                and samples[name]
                and _outclassed(name, {n: s[0] for n, s in samples.items()}, 0.85)
            ):
                continue
            timing, peak = in_fresh_process(run.measure)
            sample = {
                "prompt": run.rows * run.prompt / timing.prompt_seconds,
                "decode": run.rows / timing.step_seconds,
                "busy_threads": timing.busy_threads,
                "peak": peak,
            }
            samples[name].append(sample)
            print(run.path.name, name, run.prompt, sample, file=sys.stderr)
    return {name: medians(taken) for name, taken in samples.items()}


def _outclassed(name: str, results: Mapping[str, Rates], share: float) -> bool:
    return "lowering" not in name and all(
        results[name][measure] < share * best_peer(results, measure)[1]
        for measure in ("prompt", "decode")
    )


def _contenders(models: Models, name: str, precision: Precision) -> dict[str, Run]:
    """Give every way to run a model. A peer's ways are named after it and a comma."""
    file = models.gguf(name, GGUF_KINDS[precision])
    runs = [
        Run("lowering", models.ours(name, precision)),
        Run("genai", models.genai(name, precision)),
        Run("llama.cpp", file),
        Run("llama.cpp, flash", file),
    ]
    if program := models.ik_llama:
        runs += [Run(f"ik_llama.cpp{way}", file, program=program) for way in ("", ", repacked")]
        if precision == "int4" and name == LARGE:  # it needs a width that 256 divides
            runs.append(Run("ik_llama.cpp, IQ4_XS", models.gguf(name, "IQ4_XS"), program=program))
    if environment := models.openvino_environment if name == LARGE else None:
        runs.append(Run("OpenVINO", models.openvino(name, precision), program=environment))
    return {run.engine: run for run in runs}


def _still_in_the_race(results: Mapping[str, Rates]) -> set[str]:
    """Name each engine's best ways. A long prompt takes minutes on one that is hopeless."""
    ways = defaultdict(list)
    for name in results:
        if not _outclassed(name, results, 0.7):
            ways[name.partition(",")[0]].append(name)
    return {
        max(names, key=lambda name: results[name][measure])
        for names in ways.values()
        for measure in ("prompt", "decode")
    }


def _changed(runs: Mapping[str, Run], **changes: Any) -> dict[str, Run]:
    return {name: replace(run, **changes) for name, run in runs.items()}


def main_table(models: Models, rounds: int, prompt: int) -> list[dict[str, Any]]:
    """Measure every engine at each precision, and the limits before and after."""
    table = []
    for precision in PRECISIONS:
        runs = _contenders(models, LARGE, precision)
        if prompt > Run.prompt:
            qualified = _still_in_the_race(interleaved(runs, 1))
            runs = {name: run for name, run in runs.items() if name in qualified}
        ours, before = runs["lowering"].path, limits.measure_rates(models.work, THREADS)
        results = interleaved(_changed(runs, prompt=prompt), rounds)
        rates = limits.highest(before, limits.measure_rates(models.work, THREADS))
        results["lowering"] |= {
            "prompt_limit": limits.prompt_limit(ours, prompt, precision, rates),
            "decode_limit": rates["read"] / limits.step_bytes(ours, prompt + STEPS // 2),
            "weights_and_cache": limits.step_bytes(ours, prompt + STEPS),
        }
        table.append({"precision": precision, "prompt": prompt, "rates": rates, "engines": results})
    return table


def short_runs(models: Models, rounds: int) -> dict[str, Rates]:
    """Time a step and a run of 8 scored tokens, as a draft's guesses are, in seconds."""
    results: dict[str, Rates] = {}
    for precision in PRECISIONS:
        sequence = lowering.Session(models.ours(LARGE, precision), threads=THREADS).sequence()
        sequence.feed(range(Run.prompt))

        def seconds(tokens: int, sequence: Sequence = sequence) -> float:
            sequence.rewind(Run.prompt)
            return timeit(lambda: sequence.score(range(tokens)), number=1)

        samples = [{"step": seconds(1), "eight": seconds(8)} for _ in range(_REPEATS * rounds)]
        results[precision] = medians(samples)
    return results


def other_shapes(models: Models, rounds: int) -> dict[str, dict[str, Rates]]:
    cases: dict[str, dict[str, Run]] = {}
    for precision in ("keep", "int4"):
        main = _contenders(models, MEDIUM, precision)
        ours_and_genai = {name: main[name] for name in ("lowering", "genai")}
        wide = {"lowering": Run("lowering", models.ours(WIDE, precision))}
        wide["llama.cpp"] = Run("llama.cpp", file := models.gguf(WIDE, GGUF_KINDS[precision]))
        if program := models.ik_llama:
            wide["ik_llama.cpp, repacked"] = Run("ik_llama.cpp, repacked", file, program=program)
        looped = {"lowering, looped": Run("lowering", models.ours(LOOPED, precision))}
        # GGUF has no place for a window, and genai's windowed export fails on so long a prompt.
        windowed = {"lowering": Run("lowering", models.ours(WINDOWED, precision))}
        windowed["genai"] = Run("genai", models.genai(SMALL, precision))
        cases |= {
            f"SmolLM2-360M, {precision}": main | looped,
            f"SmolLM2-135M, {precision}": _contenders(models, SMALL, precision),
            f"2 blocks at the 40B width, prompt 128, {precision}": _changed(wide, prompt=128),
            f"135M with a window of 512, prompt 2048, {precision}": _changed(windowed, prompt=2048),
            f"360M, batch of 4, prompts 64, {precision}": _changed(
                ours_and_genai, rows=4, prompt=64
            ),
            f"360M, batch of 16, prompts 32, {precision}": _changed(
                ours_and_genai, rows=16, prompt=32
            ),
            f"360M, one thread, prompt 256, {precision}": _changed(main, threads=1, prompt=256),
        }
    for kind in ("Q8_0", "Q4_K_M"):
        file = models.gguf(LARGE, kind)
        runs = [Run("lowering", models.ours_from(file)), Run("llama.cpp, flash", file)]
        if program := models.ik_llama:
            runs.append(Run("ik_llama.cpp, repacked", file, program=program))
        cases[f"SmolLM2-1.7B from its {kind} GGUF, keep"] = {run.engine: run for run in runs}
    return {name: interleaved(runs, rounds) for name, runs in cases.items()}


def in_genai(models: Models, rounds: int) -> dict[str, dict[str, Rates]]:
    """Our exports, loaded by onnxruntime-genai."""
    return {
        precision: interleaved(
            {
                "builder": Run("genai", models.genai(MEDIUM, precision)),
                "lowering, ort": Run("genai", models.ours(MEDIUM, precision, "ort")),
                "lowering, cpu": Run("genai", models.ours(MEDIUM, precision)),
                "lowering, Session": Run("lowering", models.ours(MEDIUM, precision)),
            },
            rounds,
        )
        for precision in PRECISIONS
    }
