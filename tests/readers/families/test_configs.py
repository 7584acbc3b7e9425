"""The families' configs: as transformers completes and saves them, as published, and refused."""

import contextlib
import json
from pathlib import Path

import pytest
from readers.families.configs import CONFIGS, config_of
from readers.families.zoo import tiny
from readers.tiny import refusal, spec_of
from transformers import AutoConfig

from lowering import LoweringError
from lowering.readers.loading import open_source

IN_TRANSFORMERS = [family for family in CONFIGS if family != "iquestpltcoder"]
PUBLISHED = Path(__file__).parents[4] / "shared" / "families"


def resaved(path):
    AutoConfig.from_pretrained(path.parent).save_pretrained(path.parent / "saved")
    return path.parent / "saved" / "config.json"


@pytest.mark.parametrize("family", IN_TRANSFORMERS)
def test_a_config_means_the_same_once_transformers_has_saved_it(config_file, family):
    path = config_file(config_of(family))
    assert spec_of(resaved(path)).decoder() == spec_of(path).decoder()


@pytest.mark.parametrize("family", [*IN_TRANSFORMERS, "qwen3_vl_text"])
def test_absent_keys_get_the_defaults_of_transformers(config_file, family):
    dense = {"layer_types": ["attention"] * 32, "num_local_experts": 0}
    path = config_file({"model_type": family} | (dense if family == "granitemoehybrid" else {}))
    assert spec_of(resaved(path)).decoder() == spec_of(path).decoder()


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("gemma2", {"hidden_activation": "gelu"}, "other than tanh GELU"),
        ("gemma2", {"use_post_norm_scale": True}, "use_post_norm_scale (True) is not known"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "a soft cap"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "attention to later tokens"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 1e4}}, "must hold a block for"),
        ("gemma4_text", {"enable_moe_block": True}, "a mixture of experts"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "attention to later tokens"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "num_kv_shared_layers (3) leaves a block"),
        ("gemma4_text", {"num_kv_shared_layers": 9}, "num_kv_shared_layers (9) leaves a block"),
        ("gemma4_text", {"num_global_key_value_heads": 3}, "not a multiple of num_global"),
        ("gemma4_text", {"vocab_size_per_layer_input": 10}, "is not vocab_size"),
        ("gemma4_text", {"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config changes"),
        ("phi3", {"partial_rotary_factor": 0.5}, "6 divisors"),
        ("phi3", {"partial_rotary_factor": 0.2}, "partial_rotary_factor (0.2) turns 3"),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}, "Mamba layers"),
        ("granitemoehybrid", {"num_local_experts": 4}, "a mixture of experts"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers has 1 entries"),
        ("olmo3", {"rope_theta": 100.0}, "transformers 4 gives rope_theta (100.0)"),
        ("ministral3", {"sliding_window": 5, "layer_types": ["full_attention"] * 2}, "all layers"),
        ("olmo2", {"clip_qkv": 8}, "clipping"),
        ("dory", {"recurrent_kv_cache_mode": "last_loop"}, "depends on how a prompt is cut"),
        ("dory", {"n_recurrent_layers": 3}, "do not add up"),
        ("dory", {"n_input_layers": 3}, "leave none of num_hidden_layers (4) to loop"),
        ("dory", {"layer_types": ["mlp"] * 4}, "layer_types"),
        ("iquestpltcoder", {"plt_window_size": [4, 4]}, "plt_window_size ([4, 4])"),
        ("iquestpltcoder", {"plt_num_loops": 1}, "plt_num_loops (1)"),
        ("iquestpltcoder", {"plt_normalize_per_loop": ...}, "plt_normalize_per_loop is missing"),
        ("iquestpltcoder", {"plt_shift_scale": 2}, "plt_shift_scale (2) is not known"),
        ("ouro", {"early_exit_threshold": 0.9}, "early_exit_threshold (0.9)"),
        ("ouro", {"early_exit_step": 0}, "early_exit_step (0)"),
    ],
)
def test_what_we_do_not_compute_is_refused_by_name(config_file, family, changes, reason):
    assert reason in refusal(config_file(_config(family), **changes))


@pytest.mark.parametrize("family", [*CONFIGS, "ouro"])
def test_a_bad_value_is_never_a_crash(config_file, family):
    base = _config(family)
    for key in base:
        for value in (None, ..., -1, 1.5, 10**30, "x", [], [None], [[1]], {"x": 1}, True):
            with contextlib.suppress(LoweringError):
                spec_of(config_file(base, **{key: value})).decoder().caches()


def test_keys_of_other_tools_are_ignored(config_file):
    extras = {"unsloth_version": "1", "attn_implementation": "eager", "use_qk_norm": False}
    extras |= {"_flash_attn_2_enabled": True}
    assert spec_of(config_file(config_of("olmo2") | extras)) == spec_of(
        config_file(config_of("olmo2"))
    )


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="the published configs are absent")
@pytest.mark.filterwarnings("ignore:.*vision part is left out")
def test_published_configs_get_the_right_verdicts():
    reasons = {"nvfp4": "modelopt", "huginn": "huginn_raven", "nemotron": "nemotron_h"}
    reasons |= {"a3b": "moe", "a4b": "experts", "oss": "gpt_oss", "qwen3.5": "qwen3_5"}
    for path in PUBLISHED.glob("*.json"):
        if reason := next((reasons[word] for word in reasons if word in path.name), None):
            assert reason in refusal(path).replace(str(path), "")
        else:
            assert open_source(path)[1].decoder().parameter_count() > 9e8


def _config(family):
    if family == "ouro":
        return json.loads((tiny(family).folder / "config.json").read_text())
    return config_of(family)
