"""Prompts and steps, beside the peers."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lowering.choices import Precision
from lowering.readers.loading import stored_spec
from lowering.storage.manifest import WEIGHTS_FILE, read_manifest
from lowering.tools.benchmarks import limits
from lowering.tools.benchmarks.engines import STEPS, THREADS, Run
from lowering.tools.benchmarks.models import LOOPED, MAIN, PRECISIONS, SMALL, WIDE, WINDOWED, Models
from lowering.tools.measuring.memory import in_fresh_process
from lowering.tools.measuring.timing import Rates, best_peer, medians

PROMPTS = (512, 4096)


def interleaved(runs: Mapping[str, Run], rounds: int) -> dict[str, Rates]:
    """Medians over rounds. A peer that is far behind another on both counts gets one round only."""
    samples: dict[str, list[Rates]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            if samples[name] and _outclassed(name, {n: s[0] for n, s in samples.items()}, 0.85):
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
    paths = {
        "lowering": models.ours(name, precision),
        "genai": models.genai(name, precision),
        "llama.cpp": models.gguf(name, precision),
        "llama.cpp, flash": models.gguf(name, precision),
    }
    return {engine: Run(engine, path) for engine, path in paths.items()}


def _changed(runs: Mapping[str, Run], **changes: Any) -> dict[str, Run]:
    return {name: replace(run, **changes) for name, run in runs.items()}


def main_table(models: Models, rounds: int) -> list[dict[str, Any]]:
    """Every engine at each precision and length, and the limits just before."""
    table = []
    for precision in PRECISIONS:
        runs = _contenders(models, MAIN, precision)
        if precision == "keep":
            runs["transformers"] = Run("transformers", models.checkpoint(MAIN))
        for prompt in PROMPTS:
            if long := prompt == PROMPTS[-1]:
                runs["lowering, looped"] = Run("lowering", models.ours(LOOPED, precision))
            rates = limits.measure_rates(models.work, THREADS)
            results = interleaved(_changed(runs, prompt=prompt), 1 if long else rounds)
            # A long prompt takes minutes on a peer that is hopeless on a short one.
            runs = {name: run for name, run in runs.items() if not _outclassed(name, results, 0.5)}
            for name in (name for name in results if "lowering" in name):
                spec = stored_spec(runs[name].path, read_manifest(runs[name].path))
                weights = (runs[name].path / WEIGHTS_FILE).stat().st_size
                results[name] |= {
                    "prompt_limit": limits.prompt_limit(spec, prompt, precision, rates),
                    "decode_limit": limits.decode_limit(spec, prompt + STEPS // 2, weights, rates),
                    "weights_and_cache": weights + limits.cache_bytes(spec, prompt + STEPS),
                }
            table.append(
                {"precision": precision, "prompt": prompt, "rates": rates, "engines": results}
            )
    return table


def other_shapes(models: Models, rounds: int) -> dict[str, dict[str, Rates]]:
    cases: dict[str, dict[str, Run]] = {}
    for precision in ("keep", "int4"):
        main = _contenders(models, MAIN, precision)
        ours_and_genai = {name: main[name] for name in ("lowering", "genai")}
        wide = {"lowering": Run("lowering", models.ours(WIDE, precision))}
        wide["llama.cpp"] = Run("llama.cpp", models.gguf(WIDE, precision))
        # GGUF has no place for a window, and genai's windowed export fails on so long a prompt.
        windowed = {"lowering": Run("lowering", models.ours(WINDOWED, precision))}
        windowed["genai"] = Run("genai", models.genai(SMALL, precision))
        cases |= {
            f"SmolLM2-135M, {precision}": _contenders(models, SMALL, precision),
            f"2 blocks at the 40B width, prompt 128, {precision}": _changed(wide, prompt=128),
            f"135M with a window of 512, prompt 2048, {precision}": _changed(windowed, prompt=2048),
            f"batch of 4, prompts 64, {precision}": _changed(ours_and_genai, rows=4, prompt=64),
            f"batch of 16, prompts 32, {precision}": _changed(ours_and_genai, rows=16, prompt=32),
            f"one thread, prompt 256, {precision}": _changed(main, threads=1, prompt=256),
        }
    return {name: interleaved(runs, rounds) for name, runs in cases.items()}


def in_genai(models: Models, rounds: int) -> dict[str, dict[str, Rates]]:
    """Our exports, loaded by onnxruntime-genai."""
    return {
        precision: interleaved(
            {
                "builder": Run("genai", models.genai(MAIN, precision)),
                "lowering, ort": Run("genai", models.ours(MAIN, precision, "ort")),
                "lowering, cpu": Run("genai", models.ours(MAIN, precision)),
                "lowering, Session": Run("lowering", models.ours(MAIN, precision)),
            },
            rounds,
        )
        for precision in PRECISIONS
    }
