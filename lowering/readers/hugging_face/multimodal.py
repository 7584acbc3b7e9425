"""The text part of a checkpoint that also sees or hears."""

from typing import NamedTuple

from lowering.errors import LoweringError
from lowering.text.files import Document


class _Wrapper(NamedTuple):
    class_name: str
    text_type: str
    """The `model_type` of a text config that gives none."""


WRAPPERS = {
    "gemma3": _Wrapper("Gemma3ForConditionalGeneration", "gemma3_text"),
    "gemma4": _Wrapper("Gemma4ForConditionalGeneration", "gemma4_text"),
    "mistral3": _Wrapper("Mistral3ForConditionalGeneration", "mistral"),
    "qwen3_vl": _Wrapper("Qwen3VLForConditionalGeneration", "qwen3_vl_text"),
}
OTHER_MODULES = (
    "vision_tower",
    "visual",
    "audio_tower",
    "multi_modal_projector",
    "embed_vision",
    "embed_audio",
)
"""The modules that text never passes through."""

_TIED = "tie_word_embeddings"
_SHARED_KEYS = (
    "dtype",
    "torch_dtype",
    "quantization_config",
    "quantization",
    "auto_map",
)


def other_parts(document: Document) -> tuple[str, ...]:
    """Name what a multimodal config has beside its text part."""
    return ("vision", "audio") if document.get("audio_config") else ("vision",)


def may_be_tied(document: Document) -> bool:
    """transformers 5 writes that a whole model is tied, and still reads a head that it stores."""
    return document.get(_TIED, document["model_type"] != "qwen3_vl") is True


def text_config(origin: str, document: Document) -> Document:
    """Give a multimodal config's text part, as if it stood alone."""
    wrapper, text = WRAPPERS[document["model_type"]], document.get("text_config")
    if not isinstance(text, dict):
        raise LoweringError(f"{origin}: text_config is missing, or is not an object")
    shared = {key: document[key] for key in _SHARED_KEYS if document.get(key) is not None}
    merged = {"model_type": wrapper.text_type, **text, **shared}
    if merged["model_type"] == document["model_type"]:
        merged["model_type"] = wrapper.text_type
    if document.get(_TIED) is False:
        merged[_TIED] = False
    if isinstance(names := document.get("architectures"), list):
        merged["architectures"] = [name for name in names if not _is_whole(wrapper, str(name))]
    return merged


def _is_whole(wrapper: _Wrapper, name: str) -> bool:
    bare = wrapper.class_name.replace("ForConditionalGeneration", "Model")
    return name.endswith((wrapper.class_name, bare))
