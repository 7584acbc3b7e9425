"""Each family's GGUF file, as its converters write it, against its safetensors."""

import contextlib
import functools
import math
import re
from dataclasses import replace

import numpy as np
import pytest
from readers.families.zoo import tiny
from readers.gguf.writing import write_file
from readers.running import PARITY
from readers.tiny import load, refusal, spec_of
from safetensors.numpy import load_file

from lowering import LoweringError
from lowering.readers.gguf.rope import share_of
from lowering.readers.loading import open_source
from lowering.rope import LinearScaling, yarn_amplitude

NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{one}_proj": f"attn_{one}" for one in ("q", "k", "v", "qkv")},
    **{f"self_attn.{one}_norm": f"attn_{one}_norm" for one in ("q", "k")},
    **{f"mlp.{one}_proj": f"ffn_{one}" for one in ("gate", "up", "down")},
    "self_attn.o_proj": "attn_output",
    "mlp.gate_up_proj": "ffn_up",
    "shared_mlp.input_linear": "ffn_up",
    "shared_mlp.output_linear": "ffn_down",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale",
}
NAMES_WITH_RESULT_NORMS = NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}

WINDOW, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
EPSILON, KEY_HEADS = "attention.layer_norm_rms_epsilon", "attention.head_count_kv"
ORIGINAL, AMPLITUDE = "rope.scaling.original_context_length", "rope.scaling.attn_factor"
MSCALE_ALL = "rope.scaling.yarn_log_multiplier"
SIZES = {
    "context_length": 64,
    "embedding_length": 64,
    "block_count": 2,
    "feed_forward_length": 96,
    "attention.head_count": 4,
    KEY_HEADS: 2,
    EPSILON: 1e-6,
}
WIDE_HEADS = {"attention.key_length": 256, "attention.value_length": 256}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, ORIGINAL: 16}
MULTIPLIERS = {
    "attention.scale": 0.125,
    "embedding_scale": 12.0,
    "residual_scale": 0.6,
    "logit_scale": 3.0,
}

ARCHITECTURES = {
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "granitemoehybrid": "granite",
    "olmo3": "olmo2",
    "ministral3": "mistral3",
}
KEYS = {
    "gemma2": WIDE_HEADS
    | {WINDOW: 5, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
    "gemma3_text": WIDE_HEADS
    | {
        "block_count": 7,
        WINDOW: 5,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 50.0,
        "rope.scaling.type": "linear",
        "rope.scaling.factor": 8.0,
    },
    "gemma4_text": {
        "block_count": 4,
        "feed_forward_length": [96, 96, 192, 192],
        KEY_HEADS: [2, 1, 2, 1],
        WINDOW: 5,
        PATTERN: [True, False, True, False],
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "final_logit_softcapping": 4.0,
        "attention.shared_kv_layers": 2,
        "embedding_length_per_layer_input": 32,
        **{
            f"{key}{kind}": width
            for key in ("attention.key_length", "attention.value_length", "rope.dimension_count")
            for kind, width in (("", 32), ("_swa", 16))
        },
    },
    "phi3": {EPSILON: 1e-5, WINDOW: 9, ORIGINAL: 32, AMPLITUDE: 1.25, "rope.dimension_count": 12},
    "granitemoehybrid": MULTIPLIERS
    | {
        KEY_HEADS: [2, 2],
        "expert_count": 0,
        "expert_shared_feed_forward_length": 32,
        "ssm.state_size": 16,
        "rope.scaling.finetuned": True,
    },
    "smollm3": {"rope.freq_base": 2e6, "attention.rope_pattern": [True, False]},
    "olmo2": {EPSILON: 1e-5},
    "olmo3": YARN | {EPSILON: 1e-5, "rope.freq_base": 5e5, WINDOW: 5, PATTERN: [True, False]},
    "ministral3": YARN | {EPSILON: 1e-5, "attention.temperature_scale": 0.8, MSCALE_ALL: 0.0},
    "nanbeige": {
        "context_length": 512,
        "embedding_length": 32,
        "feed_forward_length": 64,
        "attention.key_length": 16,
        EPSILON: 1e-5,
        "rope.freq_base": 7e7,
        "num_loops": 2,
        "skip_loop_final_norm": False,
    },
}
ROPE_TENSORS = {
    "gemma4_text": {"rope_freqs.weight": [1] * 4 + [1e30] * 12},
    "phi3": {
        "rope_factors_short.weight": [1.0, 1.2, 1.4, 1.6, 1.8, 2.0],
        "rope_factors_long.weight": [1.5, 3.0, 5.0, 8.0, 12.0, 20.0],
    },
}

# The converter drops these settings, so the checkpoints have those of the released models.
_GEMMA = {"head_dim": 256, "query_pre_attn_scalar": 256}
RELEASED = {
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA | {"num_hidden_layers": 7, "sliding_window_pattern": 6},
    "smollm3": {"use_sliding_window": False},
}


def checkpoint(family):
    if family == "nanbeige":
        return PARITY / "nanbeige-small"
    return tiny(family, **RELEASED.get(family, {})).folder


@functools.cache
def converted_tensors(family):
    names = NAMES_WITH_RESULT_NORMS if family.startswith(("gemma", "olmo")) else NAMES
    tensors = {}
    for name, values in load_file(checkpoint(family) / "model.safetensors").items():
        block, module = re.fullmatch(r"(?:model\.)?(?:layers\.(\d+)\.)?(.+)", name).groups()
        module, prefix = module.removesuffix(".weight"), f"blk.{block}." if block else ""
        if family in ("gemma2", "gemma3_text") and module.endswith("norm"):
            values = values + 1
        pairs = family in ("granitemoehybrid", "smollm3", "ministral3", "nanbeige")
        if pairs and module.endswith(("q_proj", "k_proj")):
            values = values.reshape(-1, 2, 8, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        if module == "shared_mlp.input_linear":
            tensors[f"{prefix}ffn_gate.weight"], values = np.split(values, 2)
        tensors[f"{prefix}{names[module]}.weight"] = values
    return tensors


@pytest.fixture
def file_of(tmp_path):
    """Write a family's file with some keys and tensors changed. `...` removes either."""

    def write(family, keys=(), tensors=(), architecture=None):
        prefix = architecture or ARCHITECTURES.get(family, family)
        keys = SIZES | KEYS[family] | dict(keys)
        metadata = {"general.architecture": prefix} | {f"{prefix}.{k}": keys[k] for k in keys}
        tensors = converted_tensors(family) | ROPE_TENSORS.get(family, {}) | dict(tensors)
        stored = {name: np.asarray(one, "f4") for name, one in tensors.items() if one is not ...}
        return write_file(tmp_path / "model.gguf", metadata, stored)

    return write


def assert_same_weights(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in theirs:
        np.testing.assert_array_equal(ours[name].whole(), theirs[name].whole(), name)


@pytest.mark.parametrize("family", KEYS)
def test_a_file_has_the_parts_and_weights_of_its_checkpoint(file_of, family):
    (ours, our_weights), (theirs, their_weights) = load(file_of(family)), load(checkpoint(family))
    if family == "phi3":  # the file has float32 divisors, and states the amplitude
        scaling = theirs.rope_scaling
        short, long = (
            tuple(np.float32(one).tolist())
            for one in (scaling.short_divisors, scaling.long_divisors)
        )
        stated = replace(scaling, short_divisors=short, long_divisors=long, attention_factor=1.25)
        theirs = replace(theirs, rope_scaling=stated)
    assert ours.decoder() == theirs.decoder()
    assert_same_weights(our_weights, their_weights)


def test_a_granite_without_the_hybrid_keys_is_a_plain_one(file_of):
    keys = dict.fromkeys(KEYS["granitemoehybrid"].keys() - MULTIPLIERS, ...)
    spec, weights = load(
        file_of("granitemoehybrid", keys | {KEY_HEADS: 2, "feed_forward_length": 32})
    )
    hybrid, expected = load(checkpoint("granitemoehybrid"))
    assert spec.decoder() == replace(hybrid.decoder(), architecture="granite")
    assert_same_weights(weights, expected)


@pytest.mark.parametrize("sections", ["rope.dimension_sections", "rope.mrope_section"])
def test_the_text_of_qwen3_vl_is_a_qwen3(gguf_file, sections):
    norms = {
        f"blk.{block}.attn_{one}_norm.weight": np.full(6, 2 + block, "f4")
        for block in range(2)
        for one in "qk"
    }
    plain, expected = load(gguf_file({}, norms, "qwen3"))
    expected = {name: weight.whole().copy() for name, weight in expected.items()}
    keys = {f"qwen3vl.{sections}": [1, 1, 1, 0], "qwen3vl.n_deepstack_layers": 3}
    spec, weights = load(gguf_file(keys, norms, "qwen3vl"))
    assert spec == replace(plain, architecture="qwen3_vl")
    np.testing.assert_equal({name: weight.whole() for name, weight in weights.items()}, expected)


def heads(width, count, head_width):
    keys = dict.fromkeys(WIDE_HEADS, head_width)
    return keys | {"embedding_length": width, "attention.head_count": count}


NO_LONG_ROPE = dict.fromkeys(ROPE_TENSORS["phi3"], ...)
FIRST_PHI = {WINDOW: ..., AMPLITUDE: ..., "context_length": 4096, ORIGINAL: 4096}
UNSCALED = {"rope.scaling.type": ..., "rope.scaling.factor": ...}
OLLAMAS_GEMMA = UNSCALED | {"rope.freq_base": ..., "rope.freq_base_swa": ...}
OLLAMAS_THETAS = {"rope.local.freq_base": 50.0, "rope.global.freq_base": 70.0}

READINGS = [
    ("gemma2", heads(4608, 32, 128), {}, {"score_divisor_squared": 144}),
    ("gemma3_text", heads(5376, 32, 128), {}, {"score_divisor_squared": 168}),
    ("gemma3_text", heads(4096, 32, 128), {}, {"score_divisor_squared": 128}),
    (
        "gemma2",
        {WINDOW: ..., "attn_logit_softcapping": ..., "final_logit_softcapping": ...},
        {},
        {"sliding_window": 4096, "score_cap": 50, "logit_cap": 30},
    ),
    ("gemma3_text", {"rope.freq_base_swa": ...}, {}, {"window_rope_theta": 1e4}),
    ("gemma3_text", {WINDOW: ...}, {}, {"sliding_window": None}),
    ("gemma3_text", {PATTERN: 3}, {}, {"windowed_blocks": (0, 1, 3, 4, 6)}),
    ("gemma3_text", {"final_logit_softcapping": 30.0}, {}, {"logit_cap": 30}),
    ("gemma3_text", UNSCALED | {"embedding_length": 2560}, {}, {"rope_scaling": None}),
    (
        "gemma3_text",
        OLLAMAS_GEMMA | OLLAMAS_THETAS | {"final_logit_softcapping": 30.0},
        {},
        {"rope_theta": 70, "window_rope_theta": 50, "logit_cap": None, "rope_scaling": None},
    ),
    (
        "gemma3_text",
        OLLAMAS_GEMMA | {EPSILON: ..., "vision.block_count": 27, "embedding_length": 2560},
        {},
        {"rope_theta": 1e6, "rms_norm_epsilon": 1e-6, "rope_scaling": LinearScaling(8)},
    ),
    (
        "gemma4_text",
        {KEY_HEADS: 2, "feed_forward_length": 96},
        {"blk.1.attn_v.weight": np.ones((64, 64))},
        {"full_keys_as_values": False, "borrowers_are_twice_as_wide": False},
    ),
    ("phi3", {WINDOW: 0}, {}, {"sliding_window": None}),
    ("phi3", FIRST_PHI | {"embedding_length": 3072}, NO_LONG_ROPE, {"sliding_window": 2047}),
    ("phi3", FIRST_PHI | {WINDOW: 0}, dict.fromkeys(NO_LONG_ROPE, ()), {"rope_scaling": None}),
    ("granitemoehybrid", {"rope.scaling.finetuned": False}, {}, {"has_rope": False}),
    (
        "smollm3",
        {"attention.rope_pattern": ..., "block_count": 9},
        {},
        {"blocks_without_rope": (3, 7)},
    ),
    ("olmo3", {PATTERN: ..., "block_count": 5}, {}, {"windowed_blocks": (0, 1, 2, 4)}),
    ("olmo3", {"rope.freq_base_swa": 50.0}, {}, {"window_rope_theta": 50}),
    (
        "ministral3",
        {"attention.temperature_scale": ..., "rope.scaling_beta": 0.5},
        {},
        {"query_growth": 0.5, "query_growth_period": 16},
    ),
    (
        "ministral3",
        {"attention.temperature_scale": ..., "rope.scaling.type": "", "rope.scaling.factor": 0.0},
        {},
        {"query_growth": 0, "rope_scaling": None},
    ),
    ("nanbeige", {"skip_loop_final_norm": True}, {}, {"skip_norm_between_loops": True}),
]


@pytest.mark.parametrize(("family", "keys", "tensors", "fields"), READINGS)
def test_other_models_and_converters_give_the_publishers_settings(
    file_of, family, keys, tensors, fields
):
    spec = spec_of(file_of(family, keys, tensors))
    assert {field: getattr(spec, field) for field in fields} == fields


OLLAMAS_MSCALES = {MSCALE_ALL: ..., "rope.scaling.mscale": 2.0, "rope.scaling.mscale_all_dim": 0.5}
GROWTH = 0.1 * math.log(4)


@pytest.mark.parametrize(
    ("family", "keys", "architecture", "amplitude"),
    [
        ("olmo3", {AMPLITUDE: 1.5}, "olmo2", 1.5),
        ("olmo3", {AMPLITUDE: 1.5}, "olmo3", 1.5),
        ("olmo3", {AMPLITUDE: 1.0}, "olmo2", 1 + GROWTH),
        ("ministral3", {MSCALE_ALL: 1.0, "rope.scaling.beta_fast": 32.0}, None, 1),
        ("ministral3", OLLAMAS_MSCALES, None, (1 + 2 * GROWTH) / (1 + GROWTH / 2)),
    ],
)
def test_yarns_amplitude_has_several_spellings(file_of, family, keys, architecture, amplitude):
    spec = spec_of(file_of(family, keys, architecture=architecture))
    assert yarn_amplitude(spec.rope_scaling) == pytest.approx(amplitude)


def test_the_parts_that_see_and_hear_are_left_out_with_a_warning(file_of):
    others = dict.fromkeys(["v.blk.0.attn_q.bias", "a.blk.0.ln.weight", "mm.0.weight"], (1, 2))
    path = file_of("gemma4_text", {"vision.block_count": 1, "audio.block_count": 1}, others)
    with pytest.warns(UserWarning, match="its vision and audio parts are left out"):
        open_source(path)
    assert_same_weights(load(path)[1], load(checkpoint("gemma4_text"))[1])


def test_the_keys_and_values_of_a_block_that_shares_a_cache_are_skipped(file_of):
    extra = {f"blk.2.attn_{name}.weight": (1, 2) for name in ("k", "v", "k_norm")}
    weights = load(file_of("gemma4_text", {}, extra))[1]
    assert_same_weights(weights, load(checkpoint("gemma4_text"))[1])


def test_a_share_of_a_head_gives_back_its_channels():
    sizes = [(part, whole) for whole in range(1, 200) for part in range(whole + 1)]
    assert all(int(whole * share_of(part, whole)) == part for part, whole in sizes)


REFUSED = [
    ("gemma2", heads(64, 4, 32), {}, "the file lacks query_pre_attn_scalar"),
    ("gemma2", {"hidden_activation": "silu"}, {}, "gemma2.hidden_activation ('silu') is not"),
    ("gemma2", {"rope.freq_base_swa": 50.0}, {}, "gemma2.rope.freq_base_swa (50.0) is not"),
    ("gemma3_text", {"attention.causal": False}, {}, "gemma3.attention.causal (False) is not"),
    ("gemma3_text", {PATTERN: [True]}, {}, "sliding_window_pattern has 1 entries for 7 blocks"),
    ("gemma3_text", {PATTERN: 2, WINDOW: ...}, {}, "(2) needs a gemma3.attention.sliding_window"),
    ("gemma4_text", {"expert_count": 128}, {}, "gemma4.expert_count (128) is not supported"),
    ("gemma4_text", {PATTERN: [True, False, False, True]}, {}, "gives the last block a window"),
    ("gemma4_text", {PATTERN: ...}, {}, "gemma4.attention.sliding_window_pattern"),
    ("gemma4_text", {KEY_HEADS: [2, 1, 4, 1]}, {}, "head_count_kv ([2, 1, 4, 1])"),
    ("gemma4_text", {"feed_forward_length": [96, 96, 99, 99]}, {}, "but does not double"),
    ("gemma4_text", {"rope.dimension_count_swa": 8}, {}, "dimension_count_swa (8) is not gemma4"),
    ("gemma4_text", {}, {"rope_freqs.weight": ...}, "tensor rope_freqs.weight is missing"),
    ("gemma4_text", {}, {"rope_freqs.weight": [1e30] * 12 + [1] * 4}, "rope_freqs.weight.per_pair"),
    ("gemma4_text", {}, {"rope_freqs.weight": [1, 1e30]}, "rope_freqs.weight.per_pair"),
    ("phi3", {}, NO_LONG_ROPE, "rope_factors_long.weight is missing, which LongRoPE needs"),
    ("phi3", {AMPLITUDE: ...}, {}, "phi3.rope.scaling.attn_factor is missing"),
    ("phi3", {WINDOW: ...}, {}, "phi3.attention.sliding_window is missing"),
    ("phi3", {"rope.dimension_count": 16}, {}, "has 6 divisors"),
    ("phi3", {"rope.scaling.factor": 2.0}, {}, "is not supported beside another scaling"),
    ("phi3", {ORIGINAL: 64}, NO_LONG_ROPE, "phi3.rope.scaling.attn_factor (1.25) is not"),
    ("granitemoehybrid", {"attention.scale": ...}, {}, "granite.attention.scale is missing"),
    ("granitemoehybrid", {KEY_HEADS: [0, 2]}, {}, "granite.attention.head_count_kv ([0, 2])"),
    ("smollm3", {WINDOW: 5}, {}, "(5) is set, but not which blocks have that window"),
    ("olmo2", {"num_loops": 2}, {}, "olmo2.num_loops (2) is not supported"),
    ("olmo2", {"vision.block_count": 2}, {}, "olmo2.vision.block_count (2) is not supported"),
    ("ministral3", {MSCALE_ALL: 0.7}, {}, "lacks the mscale that goes with it"),
    ("ministral3", {MSCALE_ALL: ...}, {}, "yarn_log_multiplier is missing"),
    ("ministral3", {ORIGINAL: ...}, {}, "original_context_length is missing"),
    ("ministral3", {"rope.scaling_beta": 0.1}, {}, "rope.scaling_beta (0.1) is not supported"),
    ("nanbeige", {"num_loops": 0}, {}, "nanbeige.num_loops (0) is not positive"),
]


@pytest.mark.parametrize(
    ("family", "keys", "tensors", "reason"), REFUSED, ids=[row[3] for row in REFUSED]
)
def test_a_file_that_does_not_tell_the_model_is_refused(file_of, family, keys, tensors, reason):
    assert reason in refusal(file_of(family, keys, tensors))


@pytest.mark.parametrize("family", KEYS)
def test_no_value_of_a_familys_keys_gives_a_traceback(file_of, family):
    no_weights = dict.fromkeys(converted_tensors(family).keys() - {"token_embd.weight"}, ...)
    for key in (*KEYS[family], "block_count", "attention.head_count"):
        for value in (..., 0, math.inf, [0, 1], ["a", "b", "a", "b"]):
            with contextlib.suppress(LoweringError):
                spec_of(file_of(family, {key: value}, no_weights)).decoder()
