import contextlib
import math

import numpy as np
import pytest
from readers.tiny import load, refusal, spec_of

from lowering import LoweringError
from lowering.readers import read
from lowering.rope import LinearScaling, PerPairScaling

LOOP = {"llama.loop.num": 2, "llama.loop.window_size": 4}
GATES = {
    f"blk.{block}.loop_gate.{name}": np.ones(shape, np.float32)
    for block in range(2)
    for name, shape in [("weight", (4, 6)), ("bias", (4,))]
}
YARN = {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}
DIVISORS = {"rope_freqs.weight": np.array([1, 2, 8], np.float32)}

REFUSED = [
    ({"general.architecture": "mamba"}, {}, "general.architecture ('mamba') is not supported"),
    ({"general.type": "adapter"}, {}, "general.type ('adapter') is not a model"),
    ({"llama.block_count": ...}, {}, "llama.block_count is missing"),
    ({"llama.attention.layer_norm_rms_epsilon": ...}, {}, "layer_norm_rms_epsilon is missing"),
    ({"llama.block_count": 2**30}, {}, "llama.block_count (1073741824) is over the limit"),
    ({"llama.attention.head_count_kv": 3}, {}, "multiple of llama.attention.head_count_kv (3)"),
    ({"llama.feed_forward_length": [10, 12]}, {}, "llama.feed_forward_length ([10, 12])"),
    ({"llama.expert_count": 8}, {}, "llama.expert_count (8) is not supported"),
    ({"llama.attention.causal": False}, {}, "llama.attention.causal (False)"),
    ({"llama.pooling_type": 3}, {}, "llama.pooling_type (3)"),
    ({"llama.attention.scale": 0.5}, {}, "llama.attention.scale (0.5)"),
    ({"llama.attention.sliding_window_pattern": 2}, {}, "sliding_window_pattern (2)"),
    ({"llama.something_new": 1}, {}, "llama.something_new (1) is not supported"),
    ({"prism.hadamard.version": 1}, {}, "prism.hadamard.version (1)"),
    ({"llama.rope.dimension_count": 4}, {}, "dimension_count (4) is not the head width (6)"),
    ({"llama.attention.value_length": 8}, {}, "value_length (8) is not the head width (6)"),
    ({"llama.rope.scaling.type": "longrope"}, {}, "llama.rope.scaling.type ('longrope')"),
    ({"llama.rope.scaling.type": "yarn"}, {}, "llama.rope.scaling.factor (None)"),
    ({"llama.rope.scaling.factor": math.nan}, {}, "llama.rope.scaling.factor (nan)"),
    ({**YARN, "llama.rope.scaling.attn_factor": 2.0}, {}, "attn_factor (2.0) is not supported"),
    ({**YARN, "llama.rope.scaling.yarn_attn_factor": 1.0}, {}, "yarn_attn_factor (1.0) may be"),
    ({**YARN, "llama.rope.scaling.yarn_attn_factor": 0.878}, {}, "yarn_attn_factor (0.878) may"),
    ({"llama.attention.head_dim": 8, "llama.attention.key_length": 6}, {}, "head_dim (8) is not"),
    ({"llama.attention.head_dim": 6}, {"blk.0.attn_q.bias": np.ones(24, "f4")}, "shows Ollama's"),
    ({"llama.rope.mrope_section": [1, 1, 1]}, {}, "mrope_section ([1, 1, 1]) is not supported"),
    ({}, {"blk.0.ffn_up.scale": np.ones(10, np.float32)}, "blk.0.ffn_up.scale is not part"),
    (YARN, DIVISORS, "rope_freqs.weight is not supported together with YaRN"),
    ({}, {"rope_freqs.weight": np.ones(4, np.float32)}, "has 4 divisors"),
    ({}, {"rope_freqs.weight": np.zeros(3, np.float32)}, "rope_freqs.weight.per_pair.divisors.0"),
    ({}, {"rope_freqs.weight": np.ones((1, 3), np.float32)}, "not a number for each pair"),
    (LOOP, {}, "llama.loop.num (2) is set, but no tensor is a loop_gate"),
    ({"llama.loop.window_size": 4}, {}, "llama.loop.window_size (4) is set, but no tensor"),
    ({}, GATES, "blk.0.loop_gate.weight is a loop's gate, but llama.loop.num is missing"),
    ({"llama.loop.num": 2}, GATES, "but llama.loop.window_size is missing"),
    (LOOP | {"llama.loop.num": 0}, GATES, "llama.loop.num (0) is not positive"),
    (LOOP, GATES | {"blk.1.loop_gate.bias": ...}, "tensor blk.1.loop_gate.bias is missing"),
    (LOOP, GATES | {"blk.0.loop_gate.weight": np.ones((6, 4), "f4")}, "has shape [6, 4]"),
    ({}, {"blk.1.ffn_up.weight": ...}, "tensor blk.1.ffn_up.weight is missing"),
    ({}, {"blk.0.attn_q.bias": np.ones(24, np.float32)}, "tensor blk.0.attn_k.bias is missing"),
    ({}, {"blk.0.attn_q_norm.weight": np.ones(6, np.float32)}, "attn_q_norm.weight is not part"),
    ({"llama.vocab_size": 21}, {}, "token_embd.weight has shape [20, 24], expected [21, 24]"),
]


@pytest.mark.parametrize(
    ("metadata", "changed", "reason"), REFUSED, ids=[row[2] for row in REFUSED]
)
def test_what_we_do_not_compute_is_refused_by_name(gguf_file, metadata, changed, reason):
    path = gguf_file(metadata, changed)
    assert refusal(path).startswith(f"{path}: ")
    assert reason in refusal(path)


@pytest.mark.parametrize(
    ("metadata", "changed", "reason"),
    [
        ({"qwen2.attention.sliding_window": 4}, {}, "(4) is set, but not which blocks"),
        ({"qwen2.loop.num": 2}, GATES, "has no meaning with the architecture qwen2"),
        ({}, {}, "tensor blk.0.attn_q.bias is missing"),
    ],
)
def test_qwen_is_not_read_as_a_llama(gguf_file, metadata, changed, reason):
    assert reason in refusal(gguf_file(metadata, changed, "qwen2"))


@pytest.mark.parametrize(
    "metadata",
    [
        {"general.name": "x", "general.type": "model", "quantize.imatrix.file": "y", "a.b": 1},
        {"llama.expert_count": 0, "llama.attention.causal": True, "split.count": 0},
        {"llama.rope.dimension_count": 6, "llama.vocab_size": 20, "llama.rope.freq_base": 1e4},
        {"llama.rope.scaling.type": "none", "llama.rope.scaling.factor": 4.0},
        {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 1.0},
        {"llama.attention.sliding_window": 0, "llama.loop.num": 1},
        {"llama.attention.layer_norm_epsilon": 0.5},
        {"llama.attention.layer_norm_epsilon": 1e-6, "llama.attention.layer_norm_rms_epsilon": ...},
    ],
)
def test_metadata_that_changes_nothing_is_ignored(gguf_file, config_file, metadata):
    assert spec_of(gguf_file(metadata)) == spec_of(config_file())


@pytest.mark.parametrize(
    ("metadata", "changed", "scaling"),
    [
        ({"llama.rope.scale_linear": 4.0}, {}, LinearScaling(4)),
        ({"llama.rope.scaling.factor": 2.0}, DIVISORS, PerPairScaling((2, 4, 16))),
    ],
)
def test_linear_scaling_has_an_old_key_and_joins_divisors(gguf_file, metadata, changed, scaling):
    assert spec_of(gguf_file(metadata, changed)).rope_scaling == scaling


MISTRAL_7B = {
    "llama.embedding_length": 4096,
    "llama.block_count": 32,
    "llama.attention.head_count": 32,
    "llama.attention.head_count_kv": 8,
    "llama.feed_forward_length": 14336,
    "llama.context_length": 32768,
    "llama.rope.freq_base": 1e4,
}


@pytest.mark.parametrize(
    ("metadata", "window"),
    [
        (MISTRAL_7B, 4096),
        ({"general.name": "mistralai_mistral-7b-instruct-v0.1"}, 4096),
        ({"general.base_model.0.name": "Mistral 7B v0.1"}, 4096),
        ({"general.name": "Mistral 7B v0.2"}, None),
        (MISTRAL_7B | {"llama.rope.freq_base": 1e6}, None),
        (MISTRAL_7B | {"llama.attention.head_count_kv": 32}, None),
        (MISTRAL_7B | {"llama.attention.sliding_window": 0}, None),
        (MISTRAL_7B | YARN, None),
    ],
)
def test_the_first_mistral_gets_back_its_window(gguf_file, metadata, window):
    assert spec_of(gguf_file(metadata)).sliding_window == window


def test_yarn_extends_a_context_that_was_left_unscaled(gguf_file):
    assert spec_of(gguf_file(YARN)).maximum_context == 256


@pytest.mark.parametrize(("loops", "gates"), [(1, 0), (3, 4)])
def test_gates_are_used_by_any_number_of_loops_but_one(gguf_file, loops, gates):
    spec, weights = load(gguf_file(LOOP | {"llama.loop.num": loops}, GATES))
    assert (spec.loop_count, sum("loop_gate" in name for name in weights)) == (loops, gates)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_no_value_of_any_type_gives_a_traceback(gguf_file):
    base = LOOP | YARN | {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["a", "b", "c"]}
    keys = {*base, *(key for metadata, _, _ in REFUSED for key in metadata), "split.count"}
    keys |= {f"tokenizer.ggml.{key}" for key in ("token_type", "scores", "unknown_token_id")}
    for key in sorted(keys - {"general.architecture"}):
        for value in (True, -2, math.inf, "x", [1, 2, 3]):
            with contextlib.suppress(LoweringError):
                load(path := gguf_file(base | {key: value}, GATES))
                read(path).text()
