"""What Ollama's converter writes differently from llama.cpp's."""

from lowering.readers.family import Gguf
from lowering.readers.gguf.draft import GgufDraft
from lowering.readers.gguf.rope import ROTATED_WIDTH

HEAD_WIDTH = "attention.head_dim"
"""Only this converter writes it."""
EPSILON = "attention.layer_norm_epsilon"
"""A copy of a key in the config that no runtime reads if there is an RMS epsilon."""

_USUAL_NAMES = {
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
}


def read_ollama_keys(draft: GgufDraft, family: Gguf) -> None:
    """Take the sizes that the usual keys may then overrule, and set aside one that is wrong."""
    for name, usual in _USUAL_NAMES.items():
        draft.rename(name, usual)
    for field, name in (("head_width", HEAD_WIDTH), ("rms_norm_epsilon", EPSILON)):
        if draft.has(name):
            draft.set(field, draft.document[draft.key(name)], draft.key(name))
    if not draft.has(HEAD_WIDTH):
        return

    # It writes the model's width over its heads here, whatever the width of a head.
    width, heads, rotated = (
        draft.document.get(draft.key(name))
        for name in ("embedding_length", "attention.head_count", ROTATED_WIDTH)
    )
    if isinstance(width, int) and isinstance(heads, int) and heads and rotated == width // heads:
        del draft.document[draft.key(ROTATED_WIDTH)]

    if family.paired_rows and "blk.0.attn_q.bias" in draft.tensors:
        draft.refuse(
            f"{draft.show(draft.key(HEAD_WIDTH))} shows Ollama's converter, which reorders "
            "attn_q.weight but not attn_q.bias; export the model's safetensors"
        )
