import itertools
import json

import numpy as np
import pytest
from readers.tiny import arrays, load, refusal, spec_of
from safetensors.numpy import save_file

PARAMS = {
    "dim": 24,
    "n_layers": 2,
    "head_dim": 6,
    "hidden_dim": 10,
    "n_heads": 4,
    "n_kv_heads": 2,
    "norm_eps": 1e-5,
    "vocab_size": 20,
}
RENAMES = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "self_attn.": "attention.w",
    "_proj": "",
}


@pytest.fixture
def consolidated(tmp_path, tensors):
    """The tiny model as Mistral stores it: channels c and c + 3 of a head lie side by side."""
    stored = {}
    for name, values in tensors.items():
        if "q_proj" in name or "k_proj" in name:
            order = [head + c for head in range(0, len(values), 6) for c in (0, 3, 1, 4, 2, 5)]
            values = values[order]
        for old, new in RENAMES.items():
            name = name.replace(old, new)
        stored[name] = values
    folder = tmp_path / "consolidated"
    folder.mkdir()
    save_file(stored, folder / "consolidated.safetensors")
    (folder / "params.json").write_text(json.dumps(PARAMS))
    return folder


def test_mistrals_layout_gives_the_same_weights_as_hugging_faces(consolidated, checkpoint):
    np.testing.assert_equal(arrays(consolidated), arrays(checkpoint()))


def test_any_range_of_reordered_rows_can_be_read(consolidated, tensors):
    key = load(consolidated)[1]["blocks.1.attention.key.weight"]
    expected = tensors["model.layers.1.self_attn.k_proj.weight"]
    for start, stop in itertools.combinations(range(13), 2):
        np.testing.assert_array_equal(key.rows(start, stop), expected[start:stop])


def test_of_two_configs_the_one_with_weights_is_read(consolidated, config_file):
    config_file().rename(consolidated / "config.json")
    assert load(consolidated)[0].architecture == "mistral"


@pytest.mark.parametrize(
    ("window", "windows"),
    [(None, [None] * 4), (8, [8] * 4), ([None, 8], [None, 8, None, 8]), ([None], [None] * 4)],
)
def test_a_list_of_windows_repeats_over_the_blocks(config_file, window, windows):
    spec = spec_of(config_file(PARAMS, n_layers=4, sliding_window=window))
    assert spec.decoder().windows() == windows


@pytest.mark.parametrize(
    ("changes", "theta"), [({}, 1e6), ({"sliding_window": 8}, 1e4), ({"rope_theta": 5}, 5)]
)
def test_theta_defaults_as_in_mistrals_code(config_file, changes, theta):
    assert spec_of(config_file(PARAMS, **changes)).rope_theta == theta


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"moe": {"num_experts": 8}}, "moe ({'num_experts': 8}) is not supported"),
        ({"model_type": "mamba"}, "model_type ('mamba') is not supported"),
        ({"hidden_dim": ...}, "hidden_dim is missing"),
        ({"n_kv_heads": 3}, "n_heads (4) is not a multiple of n_kv_heads (3)"),
        ({"sliding_window": [4, 8]}, "windows of different sizes"),
        ({"sliding_window": [4, None, None]}, "does not repeat evenly over n_layers (2)"),
        ({"sliding_window": []}, "does not repeat evenly"),
        ({"sliding_window": [0, None]}, "sliding_window (0) is not positive"),
        ({"sliding_window": [{}]}, "sliding_window.0 ({})"),
    ],
)
def test_faults_use_the_names_in_params(config_file, changes, reason):
    assert reason in refusal(config_file(PARAMS, **changes))
