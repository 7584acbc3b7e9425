"""Map config.json to the Spec's fields: strict about what changes the result, relaxed otherwise."""

import re
from collections.abc import Iterator
from dataclasses import replace

from lowering.errors import refuse
from lowering.readers.draft import Draft
from lowering.readers.family import Family, HuggingFace, all_families
from lowering.readers.hugging_face.multimodal import WRAPPERS, may_be_tied, other_parts, text_config
from lowering.readers.hugging_face.rope import read_rope
from lowering.readers.hugging_face.unknown import unknown_settings
from lowering.readers.hugging_face.unsupported import judged_keys, unsupported_settings
from lowering.readers.hugging_face.windows import read_windows
from lowering.readers.quantized.config import read_scheme
from lowering.readers.source import Config
from lowering.text.files import Document
from lowering.weights.lazy import BFLOAT16, FLOAT16, FLOAT32

COMMON_KEYS = {
    "vocabulary_size": "vocab_size",
    "maximum_context": "max_position_embeddings",
    "model_width": "hidden_size",
    "query_head_count": "num_attention_heads",
    "key_value_head_count": "num_key_value_heads",
    "head_width": "head_dim",
    "block_count": "num_hidden_layers",
    "feed_forward_width": "intermediate_size",
    "rms_norm_epsilon": "rms_norm_eps",
    "tied_embeddings": "tie_word_embeddings",
}
_WEIGHT_TYPES = {"float16": FLOAT16, "bfloat16": BFLOAT16}

# Training saves the name of whatever class held the model. PyTorch's sharding puts a prefix before
# the model's own, and the wrappers' names say nothing of what is inside.
_SHARDING_PREFIX = re.compile("^(FSDP|DDP|Replicate)+")
_HOLDERS = (
    "OptimizedModule",
    "PeftModelForCausalLM",
    "DistributedDataParallel",
    "FullyShardedDataParallel",
)


def read_config(origin: str, document: Document) -> Config:
    if str(document.get("model_type")) in WRAPPERS:
        text = read_config(origin, text_config(origin, document))
        return replace(text, left_out=other_parts(document), may_be_tied=may_be_tied(document))
    found = _family(origin, document)
    family = found.hugging_face
    draft = Draft(dict(document), family.defaults)
    draft.values |= {"architecture": found.name, **dict.fromkeys(family.always, True)}
    for field, key in {**COMMON_KEYS, **family.keys}.items():
        draft.take(field, key)
    draft.default_to_ungrouped_heads()
    family.prepare(draft)
    read_rope(draft, family)
    read_windows(draft, family)
    family.finish(draft)
    scheme, scheme_faults = read_scheme(document)
    draft.refuse(*scheme_faults, *_other_model(draft, family), *_unread_settings(draft, family))

    weight_type = document.get("dtype") or document.get("torch_dtype")
    config = draft.finish(origin, _WEIGHT_TYPES.get(str(weight_type), FLOAT32))
    return replace(config, scheme=scheme)


def _family(origin: str, document: Document) -> Family:
    """Refuses at once, since another family's sizes would only be misread."""
    model_type = str(document.get("model_type"))
    families = {name: f for f in all_families().values() for name in f.hugging_face.model_types}
    if model_type not in families:
        found = f"({model_type!r}) is not supported" if "model_type" in document else "is missing"
        fault = f"model_type {found}; the supported ones are {', '.join([*families, *WRAPPERS])}"
        refuse(origin, [fault, *read_scheme(document)[1], *unsupported_settings(document, {})])
    return families[model_type]


def _unread_settings(draft: Draft, family: HuggingFace) -> Iterator[str]:
    settled = {*draft.asked, *(family.ignored or ())}
    unread = {key: value for key, value in draft.document.items() if key not in settled}
    yield from unsupported_settings(unread, family.unsupported)
    if family.ignored is not None:
        yield from unknown_settings(draft, [*family.ignored, *judged_keys(family.unsupported)])


def _is_class_of(family: HuggingFace, name: str) -> bool:
    """The decoder alone counts too: with a tied head, it has all the weights of the model."""
    decoders = (whole.replace("ForCausalLM", "Model") for whole in family.classes)
    known = {one.lower() for one in (*family.classes, *decoders, *_HOLDERS)}
    return _SHARDING_PREFIX.sub("", name).lower() in known


def _other_model(draft: Draft, family: HuggingFace) -> Iterator[str]:
    """Signs that the checkpoint is not what its `model_type` says."""
    model_type = draft.show("model_type")
    for name in draft.parse("architectures", list[str] | None) or ():
        if not _is_class_of(family, name):
            yield f"architectures names {name}, but {model_type} is read as {family.classes[0]}"

    if not family.ships_code:
        auto_map = draft.parse("auto_map", dict[str, object] | None) or {}
        for loader in ("AutoModelForCausalLM", "AutoModel"):
            if loader in auto_map:
                yield (
                    f"auto_map replaces {loader} with the checkpoint's own code "
                    f"({auto_map[loader]}), which is never run"
                )

    for key, neutral in (("loop_num", 1), ("loop_window_size", None)):
        if key not in family.keys.values() and draft.get(key) not in (None, neutral):
            yield f"{draft.show(key)} has no meaning with {model_type}, but with 'iquestloopcoder'"
