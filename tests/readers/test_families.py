import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from readers.running import (
    IDS,
    PARITY,
    exported,
    largest_error,
    logits_of,
    random_model,
    recorded,
)
from readers.tiny import CONFIG, load, refusal, spec_of
from transformers import AutoConfig

from lowering import LoweringError
from lowering.targets import TARGETS

BASE = {**CONFIG, "head_dim": 8}
ALTERNATING = ["sliding_attention", "full_attention"]
MISTRAL = {"model_type": "mistral", "sliding_window": 4}
QWEN_WINDOW = {"model_type": "qwen2", "sliding_window": 4, "max_window_layers": 1}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}

# A config's changes, and a misreading of them that must give other logits.
CASES = {
    "theta": ({"rope_theta": 50}, {"rope_theta": 1e4}),
    "theta in the new spelling": (
        {"rope_parameters": {"rope_theta": 50}},
        {"rope_parameters": None},
    ),
    "biases": ({"attention_bias": True, "mlp_bias": True}, {"mlp_bias": False}),
    "tying": ({"tie_word_embeddings": True, "rms_norm_eps": 0.1}, {"rms_norm_eps": 1e-6}),
    "linear": ({"rope_scaling": {"type": "linear", "factor": 4.0}}, {"rope_scaling": None}),
    "llama3": (
        {"rope_parameters": {**LLAMA3, "original_max_position_embeddings": 16}, "head_dim": 16},
        {"rope_parameters": None},
    ),
    "yarn": ({"model_type": "qwen2", "rope_scaling": YARN}, {"rope_scaling": None}),
    "yarn with the original context beside it": (
        {"rope_scaling": YARN, "original_max_position_embeddings": 48, "head_dim": 16},
        {"original_max_position_embeddings": 16},
    ),
    "yarn with mscale": (
        {"rope_scaling": {**YARN, "mscale": 2.0, "mscale_all_dim": 0.5}},
        {"rope_scaling": YARN},
    ),
    "yarn as its authors wrote it, with a null factor": (
        {"rope_scaling": {**YARN, "factor": None, "finetuned": True, "attn_factor": 1}},
        {"rope_scaling": None},
    ),
    "yarn with an attention factor": (
        {"rope_scaling": {**YARN, "attention_factor": 0.8}},
        {"rope_scaling": YARN},
    ),
    "mistral": (MISTRAL, {"sliding_window": 5}),
    "mistral without a window": ({**MISTRAL, "sliding_window": None}, MISTRAL),
    "mistral with layer types": (
        {**MISTRAL, "layer_types": ALTERNATING},
        {"layer_types": ALTERNATING[::-1]},
    ),
    "ministral": ({**MISTRAL, "model_type": "ministral"}, {"sliding_window": 64}),
    "qwen2 with its window off": (QWEN_WINDOW, {"use_sliding_window": True}),
    "qwen2 with late windows": (
        {**QWEN_WINDOW, "use_sliding_window": True},
        {"max_window_layers": 0},
    ),
    "qwen2 with layer types": (
        {**QWEN_WINDOW, "use_sliding_window": True, "layer_types": ALTERNATING},
        {"layer_types": None},
    ),
    "qwen3": ({"model_type": "qwen3", "attention_bias": True}, {"model_type": "llama"}),
}


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    """A sharded checkpoint with its config as it was given, and its logits."""
    folder, (changes, misreading) = tmp_path_factory.mktemp("checkpoint"), CASES[request.param]
    other = random_model(folder, BASE | changes | misreading)
    model = random_model(folder, BASE | changes)
    other.load_state_dict(model.state_dict(), strict=False)
    assert np.abs(logits_of(other) - logits_of(model)).max() > 1e-2
    model.save_pretrained(folder, max_shard_size="10KB")
    (folder / "config.json").rename(folder / "saved.json")
    (folder / "config.json").write_text(json.dumps(BASE | changes))
    return folder, logits_of(model)


@pytest.mark.parametrize("target", TARGETS)
def test_an_export_gives_the_logits_of_transformers(case, target, tmp_path):
    folder, expected = case
    assert largest_error(exported(folder, tmp_path, target), expected) < 1e-3


def test_a_config_means_the_same_as_transformers_5_saves_it(case):
    given, saved = (spec_of(case[0] / name) for name in ("config.json", "saved.json"))
    assert saved.decoder().windows() == given.decoder().windows()
    assert replace(saved, windowed_blocks=None) == replace(given, windowed_blocks=None)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("heads", "groups", "width"), [(5, 5, 10), (9, 3, 24), (7, 1, 100)])
def test_unusual_heads_match_or_are_refused_at_export(tmp_path, target, heads, groups, width):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": groups, "head_dim": width}
    model = random_model(tmp_path, BASE | MISTRAL | sizes)
    model.save_pretrained(tmp_path)
    if target in ("cuda", "ort") and width % 8:
        with pytest.raises(LoweringError, match=str(width)):
            exported(tmp_path, tmp_path, target)
        assert not (tmp_path / "export").exists()
    else:
        assert largest_error(exported(tmp_path, tmp_path, target), logits_of(model)) < 1e-3


@pytest.mark.parametrize("target", TARGETS)
def test_in_one_layer_a_window_of_4_lets_token_0_move_positions_up_to_3(tmp_path, target):
    random_model(tmp_path, BASE | MISTRAL | {"num_hidden_layers": 1}).save_pretrained(tmp_path)
    first, second = exported(tmp_path, tmp_path, target).logits([[0, *IDS[:11]], [1, *IDS[:11]]])
    moved = np.abs(first - second).max(axis=1) > 1e-5
    assert moved.tolist() == [True] * 4 + [False] * 8


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["loop-small", "riftco-small"])
def test_parity_checkpoints_give_their_recorded_logits(tmp_path, name, target):
    assert largest_error(exported(PARITY / name, tmp_path, target), *recorded(name)) < 1e-3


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


def test_dense_iquest_is_a_llama_with_its_own_theta(tmp_path, config_file):
    config = {**BASE, "rms_norm_eps": 1e-5}
    llama = random_model(tmp_path, {**config, "rope_theta": 500000})
    llama.save_pretrained(tmp_path)
    config_file(config, model_type="iquestcoder", clip_qkv=None, sliding_window=4)
    assert largest_error(exported(tmp_path, tmp_path), logits_of(llama)) < 1e-3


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
