"""Map GGUF metadata to the Spec's fields.

Under an architecture's prefix there is nothing but the model's arguments, so an unknown key there
changes the model. Biases and tying have no keys, and show only in the tensors.
"""

from collections.abc import Iterator

from gguf import GGMLQuantizationType

from lowering.errors import LoweringError
from lowering.readers.draft import Draft
from lowering.readers.family import Gguf, gguf_families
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
_HEAD_WIDTHS = {
    HEAD_WIDTH: "a second head width",
    "attention.value_length": "another width for values",
    ROTATED_WIDTH: "rotating only part of a head",
}
_KNOWN_KEYS = {*KEYS.values(), _WINDOW, *_HEAD_WIDTHS, *ROPE_KEYS, EPSILON}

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
    draft.values["architecture"] = name = _family_name(header, draft)
    family = gguf_families()[name]
    prefix = family.architecture
    read_ollama_keys(draft, family, header)
    for field, key in {**KEYS, **family.keys}.items():
        draft.take(field, f"{prefix}.{key}")
    if "rms_norm_epsilon" not in draft.values:
        draft.refuse(f"{draft.names['rms_norm_epsilon']} is missing")
    draft.default_to_ungrouped_heads()
    _read_tensor_names(draft, header)
    draft.values |= dict.fromkeys(family.always, True)
    read_rope(draft, prefix, header)
    _read_window(draft, family)
    draft.refuse(*_other_head_widths(draft, prefix), *_unknown_settings(draft, family))

    matrices = (tensor for tensor in header.tensors.values() if len(tensor.shape) == 2)
    kind = next((matrix.kind for matrix in matrices), GGMLQuantizationType.F32)
    return draft.finish(header.origin, PLAIN_TYPES.get(kind, FLOAT32))


def _family_name(header: Header, draft: Draft) -> str:
    """Find the file's family, or refuse at once, since another's sizes would only be misread."""
    if draft.get("general.type") not in (None, "model"):
        raise LoweringError(f"{header.origin}: {draft.show('general.type')} is not a model")
    owners = {one.architecture: name for name, one in gguf_families().items() if not one.recognize}
    if (architecture := str(draft.get("general.architecture"))) not in owners:
        raise LoweringError(
            f"{header.origin}: {draft.show('general.architecture')} is not supported; "
            f"the supported ones are {', '.join(owners)}"
        )
    for name, family in gguf_families().items():
        if family.recognize and family.recognize(draft, architecture, header.tensors):
            return name
    return owners[architecture]


def _read_tensor_names(draft: Draft, header: Header) -> None:
    draft.values["tied_embeddings"] = "output.weight" not in header.tensors
    for field, endings in _BIASES.items():
        draft.values[field] = any(name.endswith(endings) for name in header.tensors)
    embedding = header.tensors.get("token_embd.weight")
    if "vocabulary_size" not in draft.values and embedding and embedding.shape:
        draft.set("vocabulary_size", embedding.shape[0], "the row count of token_embd.weight")


def _read_window(draft: Draft, family: Gguf) -> None:
    key = f"{family.architecture}.{_WINDOW}"
    if key not in draft.document:
        restore_window(draft)
    if not (window := draft.parse(key, int | None)):
        return
    if family.windows:
        draft.take("sliding_window", key)
    elif window < (draft.size("maximum_context") or 0):
        draft.refuse(f"{draft.show(key)} is set, but not which blocks have that window")


def _other_head_widths(draft: Draft, prefix: str) -> Iterator[str]:
    width, heads = draft.size("model_width"), draft.size("query_head_count")
    if head_width := draft.size("head_width") or (width and heads and width // heads):
        for name, feature in _HEAD_WIDTHS.items():
            if draft.get(key := f"{prefix}.{name}") not in (None, head_width):
                yield (
                    f"{draft.show(key)} is not the head width ({head_width}): "
                    f"{feature} is not supported"
                )


def _unknown_settings(draft: Draft, family: Gguf) -> Iterator[str]:
    # A family that recognizes its files has judged its keys in this one.
    judges = (one for one in gguf_families().values() if one is family or one.recognize)
    prefix, known = family.architecture, _KNOWN_KEYS.union(*(one.keys.values() for one in judges))
    for key, value in draft.document.items():
        name = key.removeprefix(f"{prefix}.")
        changes_the_model = key.startswith((f"{prefix}.", _ROTATED_WEIGHTS))
        neutral = value in _NEUTRAL_SETTINGS.get(name, ())
        if changes_the_model and name not in known and not neutral:
            yield f"{draft.show(key)} is not supported"
