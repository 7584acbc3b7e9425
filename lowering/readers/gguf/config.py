"""Map GGUF metadata to the Spec's fields.

Under an architecture's prefix there is nothing but the model's arguments, so an unknown key there
changes the model. Biases and tying have no keys, and show only in the tensors.
"""

from collections.abc import Iterator

from gguf import GGMLQuantizationType

from lowering.errors import LoweringError
from lowering.readers.draft import Draft
from lowering.readers.gguf.architectures import ARCHITECTURES
from lowering.readers.gguf.header import Header
from lowering.readers.gguf.lost_windows import restore_window
from lowering.readers.gguf.ollama import EPSILON, HEAD_WIDTH, ROTATED_WIDTH, read_ollama_keys
from lowering.readers.gguf.rope import ROPE_KEYS, read_rope
from lowering.readers.gguf.weights import PLAIN_TYPES
from lowering.readers.source import Config
from lowering.weights.lazy import FLOAT32

KEYS = {
    "vocabulary_size": "vocab_size",
    "maximum_context": "context_length",
    "model_width": "embedding_length",
    "query_head_count": "attention.head_count",
    "key_value_head_count": "attention.head_count_kv",
    "head_width": "attention.key_length",
    "block_count": "block_count",
    "feed_forward_width": "feed_forward_length",
    "rms_norm_epsilon": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
}
_WINDOW = "attention.sliding_window"
_LOOP_KEYS = {"loop_count": "loop.num", "loop_window": "loop.window_size"}
_HEAD_WIDTHS = {
    HEAD_WIDTH: "a second head width",
    "attention.value_length": "another width for values",
    ROTATED_WIDTH: "rotating only part of a head",
}
_KNOWN_KEYS = {*KEYS.values(), _WINDOW, *_LOOP_KEYS.values(), *_HEAD_WIDTHS, *ROPE_KEYS, EPSILON}

# Features that we lack, with the values that leave them off.
_NEUTRAL_SETTINGS: dict[str, tuple[object, ...]] = {
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_group_count": (0,),
    "expert_group_used_count": (0,),
    "pooling_type": (0,),
    "hidden_activation": ("silu", "swish"),
    "tensor_data_layout": ("Meta AI original pth",),
    "attention.causal": (True,),
    "attention.max_alibi_bias": (0,),
    "attention.clamp_kqv": (0,),
    "rope.mrope_section": ([],),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1, -1),
    "rope.scaling.yarn_log_multiplier": (0,),
}
_ROTATED_WEIGHTS = "prism.hadamard."

_BIASES = {
    "query_key_value_bias": ("attn_q.bias", "attn_k.bias", "attn_v.bias"),
    "attention_output_bias": ("attn_output.bias",),
    "feed_forward_bias": ("ffn_gate.bias", "ffn_up.bias", "ffn_down.bias"),
}


def read_config(header: Header) -> Config:
    draft = Draft(dict(header.metadata), {})
    prefix = _architecture(header.origin, draft)
    read_ollama_keys(draft, prefix, header)
    draft.values["architecture"] = prefix
    for field, key in KEYS.items():
        draft.take(field, f"{prefix}.{key}")
    if "rms_norm_epsilon" not in draft.values:
        draft.faults.append(f"{draft.names['rms_norm_epsilon']} is missing")
    draft.default_to_ungrouped_heads()
    _read_tensor_names(draft, header)
    draft.values |= dict.fromkeys(ARCHITECTURES[prefix].always, True)
    read_rope(draft, prefix, header)
    _read_window(draft, prefix)
    _read_loops(draft, prefix, header)
    draft.faults += [*_other_head_widths(draft, prefix), *_unknown_settings(draft, prefix)]

    matrices = (tensor for tensor in header.tensors.values() if len(tensor.shape) == 2)
    kind = next((matrix.kind for matrix in matrices), GGMLQuantizationType.F32)
    return draft.finish(header.origin, PLAIN_TYPES.get(kind, FLOAT32))


def _architecture(origin: str, draft: Draft) -> str:
    """Refuses at once, since another architecture's sizes would only be misread."""
    if draft.get("general.type") not in (None, "model"):
        raise LoweringError(f"{origin}: {draft.show('general.type')} is not a model")
    if (name := str(draft.get("general.architecture"))) not in ARCHITECTURES:
        raise LoweringError(
            f"{origin}: {draft.show('general.architecture')} is not supported; "
            f"the supported ones are {', '.join(ARCHITECTURES)}"
        )
    return name


def _read_tensor_names(draft: Draft, header: Header) -> None:
    draft.values["tied_embeddings"] = "output.weight" not in header.tensors
    for field, endings in _BIASES.items():
        draft.values[field] = any(name.endswith(endings) for name in header.tensors)
    embedding = header.tensors.get("token_embd.weight")
    if "vocabulary_size" not in draft.values and embedding and embedding.shape:
        draft.set("vocabulary_size", embedding.shape[0], "the row count of token_embd.weight")


def _read_window(draft: Draft, prefix: str) -> None:
    key = f"{prefix}.{_WINDOW}"
    if key not in draft.document:
        restore_window(draft)
    if not (window := draft.parse(key, int | None)):
        return
    if ARCHITECTURES[prefix].windows:
        draft.take("sliding_window", key)
    elif window < (draft.size("maximum_context") or 0):
        draft.faults.append(f"{draft.show(key)} is set, but not which blocks have that window")


def _read_loops(draft: Draft, prefix: str, header: Header) -> None:
    """Run as a plain Llama, a looped model writes fluent nonsense."""
    keys = {field: f"{prefix}.{key}" for field, key in _LOOP_KEYS.items()}
    gate = next((name for name in header.tensors if ".loop_gate." in name), None)
    given = [key for key in keys.values() if key in draft.document]
    if not gate:
        if given and draft.get(keys["loop_count"]) != 1:
            draft.faults.append(f"{draft.show(given[0])} is set, but no tensor is a loop_gate")
    elif not ARCHITECTURES[prefix].loops:
        draft.faults.append(f"tensor {gate} has no meaning with the architecture {prefix}")
    elif absent := [key for key in keys.values() if key not in given]:
        draft.faults += (f"tensor {gate} is a loop's gate, but {key} is missing" for key in absent)
    else:
        draft.values["architecture"] = "iquestloopcoder"
        for field, key in keys.items():
            draft.take(field, key)


def _other_head_widths(draft: Draft, prefix: str) -> Iterator[str]:
    width, heads = draft.size("model_width"), draft.size("query_head_count")
    if head_width := draft.size("head_width") or (width and heads and width // heads):
        for name, feature in _HEAD_WIDTHS.items():
            if draft.get(key := f"{prefix}.{name}") not in (None, head_width):
                yield (
                    f"{draft.show(key)} is not the head width ({head_width}): "
                    f"{feature} is not supported"
                )


def _unknown_settings(draft: Draft, prefix: str) -> Iterator[str]:
    for key, value in draft.document.items():
        name = key.removeprefix(f"{prefix}.")
        changes_the_model = key.startswith((f"{prefix}.", _ROTATED_WEIGHTS))
        neutral = value in _NEUTRAL_SETTINGS.get(name, ())
        if changes_the_model and name not in _KNOWN_KEYS and not neutral:
            yield f"{draft.show(key)} is not supported"
