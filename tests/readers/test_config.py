import contextlib
import math
from pathlib import Path

import pytest
from readers.tiny import CONFIG, refusal, spec_of

from lowering.errors import LoweringError
from lowering.readers import read
from lowering.weights.lazy import BFLOAT16, FLOAT16, FLOAT32

PUBLISHED = Path(__file__).parents[3] / "shared/configs"
AUTO_MAP = {"AutoModelForCausalLM": "modeling.Custom"}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}
SLIDING = ["sliding_attention"] * 2

REFUSED = [
    ({"model_type": ...}, "model_type is missing"),
    ({"model_type": "gemma3n"}, "model_type ('gemma3n') is not supported"),
    ({"hidden_act": "gelu"}, "hidden_act ('gelu')"),
    ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config ('hqq')"),
    ({"quantization": {"bits": 4}}, "quantization ({'bits': 4})"),
    ({"model_type": "iquestcoder", "clip_qkv": 8.0}, "clip_qkv (8.0)"),
    ({"partial_rotary_factor": 0.5}, "partial_rotary_factor (0.5)"),
    ({"rope_interleaved": True}, "rope_interleaved (True)"),
    ({"num_local_experts": 8}, "num_local_experts (8)"),
    ({"final_logit_softcapping": 30}, "final_logit_softcapping (30)"),
    ({"is_causal": False}, "is_causal (False)"),
    ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
    ({"architectures": ["IQuestLoopCoderForCausalLM"]}, "IQuestLoopCoderForCausalLM"),
    ({"architectures": ["FSDPLlamaForTokenClassification"]}, "FSDPLlamaForTokenClassification"),
    ({"architectures": ["BidirectionalLlamaModel"]}, "BidirectionalLlamaModel"),
    ({"rope_scaling": {**YARN, "attn_factor": 0.8}}, "rope_scaling.attn_factor (0.8)"),
    ({"auto_map": AUTO_MAP}, "auto_map replaces AutoModelForCausalLM"),
    ({"loop_num": 2}, "loop_num (2) has no meaning with model_type ('llama')"),
    ({"loop_window_size": 64}, "loop_window_size (64) has no meaning"),
    ({"model_type": "iquestloopcoder", "loop_num": 0}, "loop_num (0) is not positive"),
    ({"sliding_window": 4}, "sliding_window (4) is set"),
    ({"layer_types": SLIDING}, "layer_types has sliding_attention"),
    ({"layer_types": ["full_attention"]}, "1 entries for num_hidden_layers (2)"),
    ({"layer_types": ["full_attention", "mamba"]}, "layer_types.1 ('mamba')"),
    ({"model_type": "qwen2", "layer_types": SLIDING}, "use_sliding_window is off"),
    ({"model_type": "qwen2", "use_sliding_window": "false"}, "use_sliding_window ('false')"),
    (
        {"model_type": "mistral", "layer_types": SLIDING, "sliding_window": None},
        "layer_types needs a sliding_window",
    ),
    ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.type ('dynamic')"),
    ({"rope_scaling": {"factor": 2}}, "rope_scaling.factor (2) is not supported"),
    ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
    ({"rope_scaling": {**YARN, "factor": True}}, "rope_scaling.factor (True)"),
    ({"rope_scaling": {**YARN, "factor": math.nan}}, "rope_scaling.factor (nan)"),
    ({"rope_scaling": {**YARN, "llama_4_scaling_beta": 0.1}}, "rope_scaling.llama_4_scaling_beta"),
    ({"rope_scaling": {**LLAMA3, "low_freq_factor": 0}}, "rope_scaling.low_freq_factor (0)"),
    ({"rope_scaling": {**LLAMA3, "low_freq_factor": 4}}, "is not above the low one"),
    ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "rope_parameters.partial_rotary_factor"),
    ({"rope_parameters": {"full_attention": YARN}}, "rope_parameters.full_attention"),
    ({"rope_parameters": {"rope_theta": -1}}, "rope_parameters.rope_theta (-1.0)"),
    ({"rope_parameters": {"rope_theta": 5}, "rope_theta": 7}, "rope_theta (5) disagree"),
    ({"rope_parameters": {"rope_theta": 5}, "rope_scaling": YARN}, "rope_scaling disagree"),
]


@pytest.mark.parametrize(("changes", "reason"), REFUSED, ids=[reason for _, reason in REFUSED])
def test_a_setting_that_we_do_not_compute_is_refused_by_name(config_file, changes, reason):
    path = config_file(**changes)
    message = refusal(path)
    assert message.startswith(f"{path}: ")
    assert reason in message


@pytest.mark.parametrize(
    "changes",
    [
        {"pretraining_tp": 2, "attention_dropout": 0.1, "use_cache": False, "notes": {"a": [1]}},
        {"hidden_act": "swish", "partial_rotary_factor": 1.0, "rope_interleaved": False},
        {"quantization_config": None, "clip_qkv": None, "rope_scaling": None},
        {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 1.0}},
        {"auto_map": {"AutoTokenizer": ["tokenization.Custom", None]}},
        {"sliding_window": 64},
        {"sliding_window": 4, "use_sliding_window": False},
        {"layer_types": ["full_attention"] * 2},
    ],
)
def test_a_setting_that_changes_nothing_is_ignored(config_file, changes):
    assert spec_of(config_file(**changes)) == spec_of(config_file())


@pytest.mark.parametrize("model_type", ["iquestcoder", "iquestloopcoder"])
def test_iquest_checkpoints_may_name_their_own_code(config_file, model_type):
    assert spec_of(config_file(model_type=model_type, auto_map=AUTO_MAP)).architecture == model_type


def test_the_readers_faults_come_with_those_of_validation(config_file):
    path = config_file(hidden_act="relu", num_key_value_heads=3, vocab_size=0)
    assert sorted(refusal(path).replace(f"{path}: ", "").splitlines()) == [
        "hidden_act ('relu'): an activation other than SiLU is not supported",
        "num_attention_heads (4) is not a multiple of num_key_value_heads (3)",
        "vocab_size (0) is not positive",
    ]


@pytest.mark.parametrize(("stated", "context"), [(64, 256), (100, 100), (256, 256)])
def test_yarn_extends_a_context_that_was_left_unscaled(config_file, stated, context):
    path = config_file(rope_scaling=YARN, max_position_embeddings=stated)
    assert spec_of(path).maximum_context == context


def test_an_enormous_block_count_is_refused_before_blocks_are_listed(config_file):
    path = config_file(model_type="qwen2", use_sliding_window=True, num_hidden_layers=10**15)
    assert f"num_hidden_layers ({10**15}) is over the limit" in refusal(path)


@pytest.mark.parametrize(
    ("changes", "weight_type"),
    [({"dtype": "bfloat16"}, BFLOAT16), ({"torch_dtype": "float16"}, FLOAT16), ({}, FLOAT32)],
)
def test_the_weight_type_has_two_spellings(config_file, changes, weight_type):
    assert read(config_file(**changes)).config.weight_type == weight_type


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen3", "iquestloopcoder"])
def test_no_value_of_any_type_gives_a_traceback(config_file, model_type):
    base = {**CONFIG, "model_type": model_type, "rope_scaling": YARN}
    base |= {"use_sliding_window": model_type == "qwen3"}
    keys = {*base, *(key for changes, _ in REFUSED for key in changes)}
    keys |= {"max_window_layers", "head_dim", "dtype", "original_max_position_embeddings"}
    for value in (None, True, -1, 0.5, math.inf, 10**400, "x", [], [[]], {"type": {}}):
        changes = [{key: value} for key in sorted(keys)]
        changes += [{"rope_scaling": {**YARN, key: value}} for key in [*YARN, "rope_theta"]]
        for change in changes:
            with contextlib.suppress(LoweringError):
                spec_of(config_file(base, **change))


REASONS = {
    "deepseek-v3.1": ["deepseek_v3", "latent attention", "experts"],
    "internlm2.5-7b": ["internlm2"],
    "mixtral-8x7b": ["mixtral", "mixture of experts"],
    "mlx-4bit-iquest-loop-instruct": ["quantized by MLX"],
}
published = pytest.mark.skipif(not PUBLISHED.is_dir(), reason="the published configs are absent")


@published
@pytest.mark.parametrize(("name", "reasons"), REASONS.items())
def test_published_models_that_we_lack_are_refused_with_their_reasons(name, reasons):
    path = PUBLISHED / f"refuse-{name}.json"
    message = refusal(path).replace(str(path), "")
    assert [reason for reason in reasons if reason not in message] == []


@published
def test_every_other_published_config_is_accepted():
    paths = set(PUBLISHED.glob("*.json")) - {PUBLISHED / f"refuse-{name}.json" for name in REASONS}
    specs = {path.stem: spec_of(path) for path in paths}
    assert len(specs["iquest-loop-40b"].decoder().weight_shapes()) == 883
    mistral, params = specs["mistral-7b-v0.1"], specs["mistral-7b-v0.1.params"]
    assert params.decoder().weight_shapes() == mistral.decoder().weight_shapes()
    assert (params.rope_theta, params.decoder().windows()[0]) == (mistral.rope_theta, 4096)
