import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from readers.reference import logits
from readers.tiny import load, refusal, spec_of
from transformers import AutoConfig, AutoModelForCausalLM

PARITY = Path(__file__).parents[1] / "parity"
IDS = np.random.default_rng(0).integers(20, size=24)
ALTERNATING = ["sliding_attention", "full_attention"]
QWEN_WINDOW = {"model_type": "qwen2", "sliding_window": 4, "max_window_layers": 1}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}

# A config's changes, and a change to its Spec that must break the match.
CASES = {
    "theta": ({"rope_theta": 50}, {"rope_theta": 1e4}),
    "theta in the new spelling": ({"rope_parameters": {"rope_theta": 50}}, {"rope_theta": 1e4}),
    "biases": ({"attention_bias": True, "mlp_bias": True}, {"rope_theta": 9}),
    "tying": ({"tie_word_embeddings": True, "rms_norm_eps": 0.1}, {"rms_norm_epsilon": 1e-6}),
    "linear": ({"rope_scaling": {"type": "linear", "factor": 4.0}}, {"rope_scaling": None}),
    "llama3": (
        {"rope_parameters": {**LLAMA3, "original_max_position_embeddings": 16}, "head_dim": 16},
        {"rope_scaling": None},
    ),
    "yarn": ({"model_type": "qwen2", "rope_scaling": YARN}, {"rope_scaling": None}),
    "yarn with the original context beside it": (
        {"rope_scaling": YARN, "original_max_position_embeddings": 48, "head_dim": 16},
        {"rope_scaling": None},
    ),
    "mistral": (
        {"model_type": "mistral", "sliding_window": 4, "head_dim": 10},
        {"sliding_window": 5},
    ),
    "mistral without a window": (
        {"model_type": "mistral", "sliding_window": None},
        {"sliding_window": 4},
    ),
    "mistral with layer types": (
        {"model_type": "mistral", "sliding_window": 4, "layer_types": ALTERNATING, "head_dim": 6},
        {"windowed_blocks": None},
    ),
    "ministral": (
        {"model_type": "ministral", "sliding_window": 4, "head_dim": 6},
        {"sliding_window": None},
    ),
    "qwen2 with its window off": (QWEN_WINDOW, {"sliding_window": 4}),
    "qwen2 with late windows": (
        {**QWEN_WINDOW, "use_sliding_window": True},
        {"windowed_blocks": None},
    ),
    "qwen2 with layer types": (
        {**QWEN_WINDOW, "use_sliding_window": True, "layer_types": ALTERNATING},
        {"windowed_blocks": (1,)},
    ),
    "qwen3": ({"model_type": "qwen3", "attention_bias": True}, {"query_key_norm": False}),
}


@pytest.mark.parametrize(("changes", "mistake"), CASES.values(), ids=CASES)
def test_what_is_read_gives_the_logits_of_transformers(config_file, changes, mistake):
    folder = config_file(**changes).parent
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, 0.5)
        expected = model(torch.tensor(IDS[None]), use_cache=False).logits[0].numpy()
    model.save_pretrained(folder, max_shard_size="10KB")
    spec_as_saved = spec_of(folder)
    config_file(**changes)

    spec, weights = load(folder)

    assert np.abs(logits(spec, weights, IDS) - expected).max() < 1e-4
    assert np.abs(logits(spec_as_saved, weights, IDS) - expected).max() < 1e-4
    assert np.abs(logits(replace(spec, **mistake), weights, IDS) - expected).max() > 1e-2


@pytest.mark.parametrize("name", ["loop-small", "riftco-small"])
def test_parity_checkpoints_give_their_recorded_logits(name):
    recorded = np.load(PARITY / name / "expected.npz")
    computed = logits(*load(PARITY / name), recorded["input_ids"][0])
    np.testing.assert_allclose(computed, recorded["logits"][0], atol=1e-3)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "ministral", "qwen2", "qwen3"])
def test_absent_keys_get_the_defaults_of_transformers(config_file, model_type):
    path = config_file({"model_type": model_type})
    spec, config = spec_of(path), AutoConfig.from_pretrained(path.parent)
    assert spec.vocabulary_size == config.vocab_size
    assert spec.maximum_context == config.max_position_embeddings
    assert spec.model_width == config.hidden_size
    assert spec.query_head_count == config.num_attention_heads
    assert spec.key_value_head_count == config.num_key_value_heads
    assert spec.block_count == config.num_hidden_layers
    assert spec.feed_forward_width == config.intermediate_size
    assert spec.rms_norm_epsilon == config.rms_norm_eps
    assert spec.rope_theta == config.rope_parameters["rope_theta"]
    assert spec.sliding_window == getattr(config, "sliding_window", None)
    assert spec.tied_embeddings == config.tie_word_embeddings


def test_a_fault_says_when_a_value_is_the_familys_default(config_file):
    path = config_file(model_type="mistral", num_key_value_heads=...)
    assert "(4) is not a multiple of default num_key_value_heads (8)" in refusal(path)


@pytest.mark.parametrize(("model_type", "heads"), [("llama", ...), ("qwen2", None)])
def test_without_key_value_heads_each_query_head_has_its_own(config_file, model_type, heads):
    path = config_file(model_type=model_type, num_key_value_heads=heads)
    assert spec_of(path).key_value_head_count == 4


def test_dense_iquest_is_a_llama_with_its_own_theta(checkpoint):
    settings = {"head_dim": 6, "rms_norm_eps": 1e-5}
    llama = logits(*load(checkpoint(**settings, rope_theta=500000)), IDS)
    folder = checkpoint(**settings, model_type="iquestcoder", clip_qkv=None, sliding_window=4)
    np.testing.assert_array_equal(logits(*load(folder), IDS), llama)


@pytest.fixture
def looped(tmp_path, config_file):
    shutil.copy(PARITY / "loop-small/model.safetensors", tmp_path)
    base = json.loads((PARITY / "loop-small/config.json").read_text())
    return lambda **changes: config_file(base, **changes).parent


@pytest.mark.parametrize(("loops", "gates"), [(1, 0), (2, 6), (5, 6)])
def test_gates_are_used_by_any_number_of_loops_but_one(looped, loops, gates):
    spec, weights = load(looped(loop_num=loops))
    assert spec.loop_count == loops
    assert sum("loop_gate" in name for name in weights) == gates


def test_gates_are_never_dropped_to_make_a_llama(looped):
    folder = looped(model_type="llama", architectures=..., loop_num=..., loop_window_size=...)
    assert "model.gate_projections.0.weight is not part of the model" in refusal(folder)


def test_loop_keys_without_gates_are_refused(checkpoint):
    folder = checkpoint(model_type="iquestloopcoder", head_dim=6, loop_num=2)
    assert "model.gate_projections.0.weight is missing" in refusal(folder)
