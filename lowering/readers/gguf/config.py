"""Map GGUF metadata to the Spec's fields.

Under an architecture's prefix there is nothing but the model's arguments, so an unknown key there
changes the model. Biases and tying have no keys, and show only in the tensors.
"""

from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase

from gguf import GGMLQuantizationType

from lowering.errors import LoweringError
from lowering.readers.family import Gguf, gguf_families
from lowering.readers.gguf.draft import GgufDraft
from lowering.readers.gguf.header import Header
from lowering.readers.gguf.multimodal import OTHER_KEYS, other_parts
from lowering.readers.gguf.ollama import EPSILON, HEAD_WIDTH, read_ollama_keys
from lowering.readers.gguf.rope import ROPE_KEYS, ROTATED_WIDTH, read_rope
from lowering.readers.gguf.weights import PLAIN_TYPES
from lowering.readers.gguf.windows import read_windows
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
_HEAD_WIDTHS = {
    HEAD_WIDTH: "a second head width",
    "attention.value_length": "another width for values",
    ROTATED_WIDTH: "rotating only part of a head",
}
_KNOWN_KEYS = {*KEYS.values(), *_HEAD_WIDTHS, *ROPE_KEYS, EPSILON}
_MAY_BE_ARRAYS = ("query_head_count", "key_value_head_count", "feed_forward_width")

# Features that we lack, with the values that leave them off.
_NEUTRAL_SETTINGS: dict[str, tuple[object, ...]] = {
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_group_count": (0,),
    "expert_group_used_count": (0,),
    "pooling_type": (0,),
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
    architecture = str(header.metadata.get("general.architecture"))
    draft = GgufDraft(dict(header.metadata), {}, architecture=architecture, tensors=header.tensors)
    draft.values["architecture"] = name = _family_name(header.origin, draft)
    family = gguf_families()[name]
    draft.defaults = {draft.key(name): value for name, value in family.defaults.items()}
    read_ollama_keys(draft, family)
    for field, key in {**KEYS, **family.keys}.items():
        draft.take(field, draft.key(key))
    if "rms_norm_epsilon" not in draft.values:
        draft.refuse(f"{draft.names['rms_norm_epsilon']} is missing")
    _read_uniform_arrays(draft)
    draft.default_to_ungrouped_heads()
    _read_tensor_names(draft)
    draft.values |= dict.fromkeys(family.always, True)
    family.prepare(draft)
    read_rope(draft)
    read_windows(draft, family)
    family.finish(draft)
    draft.refuse(*_other_head_widths(draft), *_unknown_settings(draft, family))

    matrices = (tensor for tensor in header.tensors.values() if len(tensor.shape) == 2)
    kind = next((matrix.kind for matrix in matrices), GGMLQuantizationType.F32)
    config = draft.finish(header.origin, PLAIN_TYPES.get(kind, FLOAT32))
    return replace(config, left_out=other_parts(header.tensors) if family.multimodal else ())


def _family_name(origin: str, draft: GgufDraft) -> str:
    """Find the file's family, or refuse at once, since another's sizes would only be misread."""
    if draft.get("general.type") not in (None, "model"):
        raise LoweringError(f"{origin}: {draft.show('general.type')} is not a model")
    families = gguf_families()
    supported = sorted({family.architecture for family in families.values()})
    if draft.architecture not in supported:
        raise LoweringError(
            f"{origin}: {draft.show('general.architecture')} is not supported; "
            f"the supported ones are {', '.join(supported)}"
        )
    for name, family in families.items():
        if family.recognize and family.recognize(draft):
            return name
    owners = {one.architecture: name for name, one in families.items() if not one.recognize}
    return owners[draft.architecture]


def _read_uniform_arrays(draft: GgufDraft) -> None:
    """A size may be given once for each block."""
    for field in _MAY_BE_ARRAYS:
        sizes, count = draft.values.get(field), draft.size("block_count")
        if isinstance(sizes, list) and len(sizes) == count and len(set(sizes)) == 1:
            draft.values[field] = sizes[0]


def _read_tensor_names(draft: GgufDraft) -> None:
    draft.values["tied_embeddings"] = "output.weight" not in draft.tensors
    in_blocks = [name for name in draft.tensors if name.startswith("blk.")]
    for field, endings in _BIASES.items():
        draft.values[field] = any(name.endswith(endings) for name in in_blocks)
    embedding = draft.tensors.get("token_embd.weight")
    if "vocabulary_size" not in draft.values and embedding and embedding.shape:
        draft.set("vocabulary_size", embedding.shape[0], "the row count of token_embd.weight")


def _other_head_widths(draft: GgufDraft) -> Iterator[str]:
    """Compare the widths that the family has not read with the head's."""
    if head_width := draft.head_width():
        for name, feature in _HEAD_WIDTHS.items():
            key = draft.key(name)
            if key not in draft.asked and draft.get(key) not in (None, head_width):
                yield (
                    f"{draft.show(key)} is not the head width ({head_width}): "
                    f"{feature} is not supported"
                )


def _unknown_settings(draft: GgufDraft, family: Gguf) -> Iterator[str]:
    ignored = (*_KNOWN_KEYS, *family.ignored, *(OTHER_KEYS if family.multimodal else ()))
    neutral = _NEUTRAL_SETTINGS | {"hidden_activation": family.activations}
    for key, value in draft.document.items():
        if key in draft.asked or not key.startswith((draft.key(""), _ROTATED_WEIGHTS)):
            continue
        name = key.removeprefix(draft.key(""))
        if value not in neutral.get(name, ()) and not any(fnmatchcase(name, x) for x in ignored):
            yield f"{draft.show(key)} is not supported"
