"""What Ollama's converter writes differently from llama.cpp's."""

from lowering.readers.draft import Draft
from lowering.readers.family import Gguf
from lowering.readers.gguf.header import Header

HEAD_WIDTH = "attention.head_dim"
"""Only this converter writes it."""
EPSILON = "attention.layer_norm_epsilon"
"""A copy of a key in the config that no runtime reads if there is an RMS epsilon."""
ROTATED_WIDTH = "rope.dimension_count"


def read_ollama_keys(draft: Draft, family: Gguf, header: Header) -> None:
    """Take the sizes that the usual keys may then overrule, and set aside one that is wrong."""
    prefix = family.architecture
    for field, key in (("head_width", HEAD_WIDTH), ("rms_norm_epsilon", EPSILON)):
        if f"{prefix}.{key}" in draft.document:
            draft.take(field, f"{prefix}.{key}")
    if "head_width" not in draft.values:
        return

    # It writes the model's width over its heads here, whatever the width of a head.
    width, heads, rotated = (
        draft.get(f"{prefix}.{key}")
        for key in ("embedding_length", "attention.head_count", ROTATED_WIDTH)
    )
    if isinstance(width, int) and isinstance(heads, int) and heads and rotated == width // heads:
        del draft.document[f"{prefix}.{ROTATED_WIDTH}"]

    if family.paired_rows and "blk.0.attn_q.bias" in header.tensors:
        draft.refuse(
            f"{draft.show(f'{prefix}.{HEAD_WIDTH}')} shows Ollama's converter, which reorders "
            "attn_q.weight but not attn_q.bias; export the model's safetensors"
        )
