"""Each family's speed at its published width, with a few blocks of random weights."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from safetensors.numpy import save_file

import lowering
from lowering.choices import Precision
from lowering.model.random_weights import random_weights
from lowering.readers.loading import open_source
from lowering.readers.native import NATIVE, spec_document
from lowering.targets import cpu
from lowering.tools.benchmarks import limits
from lowering.tools.benchmarks.engines import STEPS, THREADS, Run
from lowering.tools.benchmarks.models import GGUF_KINDS, SMALL, Models
from lowering.tools.benchmarks.speed import interleaved
from lowering.tools.measuring.timing import Rates
from lowering.weights.lazy import BFLOAT16

_PROMPT = 256
_SIZE_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "num_hidden_layers",
)


def _config(model_type: str, *sizes: int, **more: Any) -> dict[str, Any]:
    """A small vocabulary keeps the head from hiding so few blocks."""
    small = {"vocab_size": 4096, "tie_word_embeddings": True, "max_position_embeddings": 32768}
    return {"model_type": model_type, **dict(zip(_SIZE_KEYS, sizes, strict=True)), **small, **more}


_ALTERNATING = ["sliding_attention", "full_attention"]
_LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [4.0] * 48}
_PHI_4 = {"partial_rotary_factor": 0.75, "rope_scaling": _LONG_ROPE}
_MULTIPLIERS = {"attention_multiplier": 1 / 64, "residual_multiplier": 0.22, "logits_scaling": 8}
_ONE_PASS = "LoopCoder-V2 7B"
_BESIDE_LLAMA_CPP = ("Gemma 3 1B", "Nanbeige 4.2 3B")
_SMOL_WORDS = 49152  # llama.cpp needs a tokenizer
_GEMMA_4 = {
    "layer_types": ["sliding_attention", *_ALTERNATING] * 2,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": 4096,
    "final_logit_softcapping": 30.0,
}
_PLT = {
    "plt_num_loops": 2,
    "plt_window_size": [64, 0],
    "plt_normalize_per_loop": True,
    "plt_gate_use_hidden_states": True,
}
CONFIGS = {
    "Llama 3.2 3B": _config("llama", 3072, 8192, 24, 8, 128, 3),
    "Gemma 2 2B": _config("gemma2", 2304, 9216, 8, 4, 256, 4),
    "Gemma 3 1B": _config("gemma3_text", 1152, 6912, 4, 1, 256, 6, vocab_size=_SMOL_WORDS),
    "Gemma 4 E2B": _config("gemma4_text", 1536, 6144, 8, 1, 256, 6, **_GEMMA_4),
    "Phi-4-mini": _config("phi3", 3072, 8192, 24, 8, 128, 3, **_PHI_4),
    "Granite 3.3 2B": _config("granite", 2048, 8192, 32, 8, 64, 4, **_MULTIPLIERS),
    "SmolLM3 3B": _config("smollm3", 2048, 11008, 16, 4, 128, 4),
    "OLMo 3 7B": _config("olmo3", 4096, 11008, 32, 32, 128, 2, layer_types=_ALTERNATING),
    "Ministral 3 3B": _config("ministral3", 3072, 9216, 32, 8, 128, 3),
    "Nanbeige 4.2 3B": _config(
        "nanbeige", 3072, 10752, 48, 8, 128, 2, num_loops=2, vocab_size=_SMOL_WORDS
    ),
    "Ouro 1.4B": _config("ouro", 2048, 5632, 16, 16, 128, 2),
    "Dory 4B": _config("dory", 2560, 7168, 16, 4, 256, 3, n_input_layers=1, n_output_layers=1),
    _ONE_PASS: _config("iquestpltcoder", 5120, 27648, 40, 8, 128, 2, **_PLT),
}


def family_table(models: Models, rounds: int) -> dict[str, dict[str, Rates]]:
    """Measure them all in the same rounds, with each one's share of the limit."""
    table = {}
    for precision in ("keep", "int4"):
        runs: dict[str, Run] = {}
        for name in CONFIGS:
            runs |= _runs(models, name, precision)
        before = limits.measure_rates(models.work, THREADS)
        table[precision] = results = interleaved(runs, rounds, alike=False)
        rates = limits.highest(before, limits.measure_rates(models.work, THREADS))
        for name in CONFIGS:
            folder = runs[name].path
            read = limits.step_bytes(folder, _PROMPT + STEPS // 2, one_pass=name == _ONE_PASS)
            results[name] |= {
                "prompt_limit": limits.prompt_limit(folder, _PROMPT, precision, rates),
                "decode_limit": rates["read"] / read,
            }
    return {str(precision): results for precision, results in table.items()}


def _runs(models: Models, name: str, precision: Precision) -> dict[str, Run]:
    folder = name.replace(" ", "-")
    _make_checkpoint(models, models.work / folder, CONFIGS[name])
    runs = {name: Run("lowering", models.ours(folder, precision))}
    if name in _BESIDE_LLAMA_CPP:
        file = models.gguf(folder, GGUF_KINDS[precision])
        runs |= {f"{name}: {way}": Run(way, file) for way in ("llama.cpp", "llama.cpp, flash")}
    if name == _ONE_PASS:
        two_passes = models.work / f"{folder}-two-passes-{precision}"
        if not two_passes.exists():
            with mock.patch.object(cpu, "join_loops", _leave_alone):
                lowering.export(models.work / folder, two_passes, precision=precision)
        runs[f"{name}: two passes"] = Run("lowering", two_passes)
    return {way: replace(run, prompt=_PROMPT) for way, run in runs.items()}


def _leave_alone(model: object) -> None:
    """A pass that does nothing."""


def _make_checkpoint(models: Models, folder: Path, config: dict[str, Any]) -> None:
    if (folder / NATIVE.weights_file).exists():
        return
    folder.mkdir(exist_ok=True)
    (folder / "published.json").write_text(json.dumps(config))
    spec = open_source(folder / "published.json")[1]
    (folder / NATIVE.config_file).write_text(json.dumps(spec_document(spec)))
    if spec.vocabulary_size == _SMOL_WORDS:
        shutil.copy(models.checkpoint(SMALL) / "tokenizer.json", folder)
    weights = random_weights(spec.decoder(), 0, BFLOAT16)
    save_file({name: one.whole() for name, one in weights.items()}, folder / NATIVE.weights_file)
