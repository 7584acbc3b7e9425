"""A tied model may store its one matrix as the embedding, as the head, or as both."""

from dataclasses import replace

import numpy as np

from lowering.errors import LoweringError
from lowering.readers.source import Tensors
from lowering.weights.lazy import Weight

_EMBEDDING, _HEAD = "token_embedding.weight", "language_model_head.weight"


def tie_embeddings(tensors: Tensors) -> Tensors:
    stored, stored_name = tensors.stored, tensors.stored_name
    embedding, head = stored_name(_EMBEDDING), stored_name(_HEAD)
    if head not in stored:
        return tensors
    if embedding not in stored:
        return replace(
            tensors, stored_name=lambda name: head if name == _EMBEDDING else stored_name(name)
        )
    if _differ(stored[embedding], stored[head]):
        # Runtimes disagree on this model: some drop the head, and transformers 5 unties.
        raise LoweringError(
            f"{tensors.origin}: the config ties {head} to {embedding}, but the two differ; "
            "turn the tying off in the config to use both"
        )
    return replace(tensors, stored={name: stored[name] for name in stored if name != head})


def with_head(tensors: Tensors) -> Tensors:
    """Let the embedding stand for a head that is not stored."""
    embedding, head = map(tensors.stored_name, (_EMBEDDING, _HEAD))
    if embedding not in tensors.stored:
        return tensors
    return replace(tensors, stored={head: tensors.stored[embedding], **tensors.stored})


def _differ(first: Weight, second: Weight) -> bool:
    if first.shape != second.shape:
        return True
    if len(first.shape) != 2 or 0 in first.shape:
        return False  # validation refuses the shape
    # Bits are compared, so that a NaN in both is reported as a NaN.
    return any(
        ours.astype(np.float32).tobytes() != theirs.astype(np.float32).tobytes()
        for ours, theirs in zip(first.pieces(), second.pieces(), strict=True)
    )
