"""Mistral's own format: params.json and consolidated.safetensors."""

from lowering.model.spec import BaseSpec
from lowering.readers.checkpoint_format import CheckpointFormat
from lowering.readers.draft import Draft
from lowering.readers.rotary_rows import split_rotary_pairs
from lowering.readers.source import Config
from lowering.readers.tensor_map import TensorMap
from lowering.text.files import Document
from lowering.weights.lazy import BFLOAT16, Weight

_KEYS = {
    "vocabulary_size": "vocab_size",
    "maximum_context": "max_seq_len",
    "model_width": "dim",
    "query_head_count": "n_heads",
    "key_value_head_count": "n_kv_heads",
    "head_width": "head_dim",
    "block_count": "n_layers",
    "feed_forward_width": "hidden_dim",
    "rms_norm_epsilon": "norm_eps",
    "rope_theta": "rope_theta",
    "sliding_window": "sliding_window",
    "tied_embeddings": "tied_embeddings",
}
_KNOWN_KEYS = {*_KEYS.values(), "max_position_embeddings", "max_batch_size"}
_NEUTRAL_SETTINGS = {"model_type": "transformer", "causal": True, "use_biases": False}

_TENSORS = TensorMap(
    {
        "token_embedding": "tok_embeddings",
        "blocks.N.attention_norm": "layers.N.attention_norm",
        "blocks.N.attention.query": "layers.N.attention.wq",
        "blocks.N.attention.key": "layers.N.attention.wk",
        "blocks.N.attention.value": "layers.N.attention.wv",
        "blocks.N.attention.output": "layers.N.attention.wo",
        "blocks.N.feed_forward_norm": "layers.N.ffn_norm",
        "blocks.N.feed_forward.gate": "layers.N.feed_forward.w1",
        "blocks.N.feed_forward.down": "layers.N.feed_forward.w2",
        "blocks.N.feed_forward.up": "layers.N.feed_forward.w3",
        "final_norm": "norm",
        "language_model_head": "output",
    }
)


def _read_config(origin: str, document: Document) -> Config:
    settings = {key: value for key, value in document.items() if value is not None}
    # Only Mistral 7B v0.1 has a window and no theta, and it alone was trained with 10,000.
    theta = 1e4 if "sliding_window" in settings else 1e6
    draft = Draft(settings, {"max_seq_len": 32768, "rope_theta": theta})
    draft.values["architecture"] = "mistral"
    for field, key in _KEYS.items():
        draft.take(field, key)
    if "max_position_embeddings" in settings:
        draft.take("maximum_context", "max_position_embeddings")
    draft.default_to_ungrouped_heads()
    if isinstance(settings.get("sliding_window"), list):
        _read_window_pattern(draft)

    # This file holds nothing but the model's arguments, so an unknown one changes the model.
    draft.refuse(
        *(
            f"{draft.show(key)} is not supported in Mistral's params.json"
            for key, value in settings.items()
            if key not in _KNOWN_KEYS and value != _NEUTRAL_SETTINGS.get(key)
        )
    )
    return draft.finish(origin, BFLOAT16)


def _read_window_pattern(draft: Draft) -> None:
    """A list of windows repeats over the blocks, with null for full attention."""
    draft.values["sliding_window"] = None
    pattern = draft.parse("sliding_window", list[int | None])
    block_count = draft.size("block_count")
    if pattern is None or block_count is None:
        return
    windows = set(pattern) - {None}
    if len(windows) > 1:
        draft.refuse(f"{draft.show('sliding_window')} has windows of different sizes")
    elif not pattern or block_count % len(pattern):
        draft.refuse(
            f"{draft.show('sliding_window')} does not repeat evenly over {draft.show('n_layers')}"
        )
    elif windows:
        blocks = [block for block in range(block_count) if pattern[block % len(pattern)]]
        draft.values |= {"sliding_window": windows.pop(), "windowed_blocks": blocks}


def _arrange(spec: BaseSpec, stored_name: str, weight: Weight) -> Weight:
    if stored_name.endswith((".wq.weight", ".wk.weight")):
        return split_rotary_pairs(weight, spec.width_per_head)
    return weight


MISTRAL = CheckpointFormat(
    config_file="params.json",
    weights_file="consolidated.safetensors",
    typical_keys={"dim", "n_layers", "n_heads", "n_kv_heads", "norm_eps", "rope_theta"},
    read_config=_read_config,
    stored_name=lambda spec, name: _TENSORS.stored_name(name),
    is_harmless=lambda config, spec, stored_name: stored_name == "rope.freqs",
    arrange=_arrange,
)
