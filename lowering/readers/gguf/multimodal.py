"""The parts that see and hear, which Ollama's converter keeps in the text model's file."""

from collections.abc import Collection

_PARTS = {"v.": "vision", "a.": "audio"}
OTHER_TENSORS = (*_PARTS, "mm.")
"""How the names of the tensors start that text never passes through."""
OTHER_KEYS = ("vision.*", "audio.*", "mm.*", "image_token_index", "spatial_merge_size")


def other_parts(tensors: Collection[str]) -> tuple[str, ...]:
    starts = {name[:2] for name in tensors}
    return tuple(part for start, part in _PARTS.items() if start in starts)
