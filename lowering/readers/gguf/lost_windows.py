"""Give Mistral 7B v0.1 back the window that converters leave out of its GGUF files."""

import re

from lowering.readers.draft import Draft

_WINDOW = 4096
_NAME = re.compile(r"mistral.?7b(.?instruct)?.?v0[._]1(?!\d)", re.IGNORECASE)
_NAMING_KEYS = re.compile(r"general\.(name|source\..+|base_model\.\d+\..+)")

# Fine-tunes keep these and the window, under any name and with a few more tokens.
_SIZES = {
    "model_width": 4096,
    "block_count": 32,
    "query_head_count": 32,
    "key_value_head_count": 8,
    "feed_forward_width": 14336,
    "maximum_context": 32768,
}


def restore_window(draft: Draft) -> None:
    """The later versions have the same sizes and no window, and a theta of 1,000,000."""
    values = draft.values
    if values["architecture"] != "llama" or values.get("rope_theta", 1e4) != 1e4:
        return
    names = (str(value) for key, value in draft.document.items() if _NAMING_KEYS.fullmatch(key))
    has_its_sizes = all(values.get(field) == size for field, size in _SIZES.items())
    if not values.get("rope_scaling") and (has_its_sizes or any(map(_NAME.search, names))):
        draft.set("sliding_window", _WINDOW, "Mistral 7B v0.1's sliding window")
