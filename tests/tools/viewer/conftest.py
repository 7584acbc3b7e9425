import json

import pytest

LOOPED = {
    "model_type": "iquestloopcoder",
    "vocab_size": 50,
    "max_position_embeddings": 256,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_hidden_layers": 3,
    "intermediate_size": 96,
    "loop_num": 2,
    "loop_window_size": 8,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}


@pytest.fixture
def config(tmp_path):
    """Writes a small looped model's config with some changes, and gives its path."""

    def write(file_name="looped.json", /, **changes):
        path = tmp_path / file_name
        path.write_text(json.dumps(LOOPED | changes))
        return str(path)

    return write


@pytest.fixture
def hostile_config(config):
    """Both its name and one of its faults hold markup, escapes and a control character."""
    return config(
        '<img src=x onerror="document.title=1">&amp;\\N\x07.json',
        architectures=["</script><script>document.title=2</script>\\"],
    )
