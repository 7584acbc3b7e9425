"""Small models in which some channels are far larger than the rest."""

import dataclasses

from models import DENSE, drawn

SPEC = dataclasses.replace(
    DENSE, maximum_context=64, model_width=128, query_head_count=8, key_value_head_count=4
)
TIED = dataclasses.replace(SPEC, tied_embeddings=True)
LOOPED = dataclasses.replace(SPEC, architecture="iquestloopcoder", loop_count=2, loop_window=7)

_ATTENTION = [f"blocks.0.attention.{part}.weight" for part in ("query", "key", "value")]
_FEED_FORWARD = [f"blocks.1.feed_forward.{part}.weight" for part in ("gate", "up")]

PLACES = {
    "attention": (SPEC, "blocks.0.attention_norm.scale", _ATTENTION),
    "looped": (LOOPED, "blocks.0.attention_norm.scale", _ATTENTION),
    "feed-forward": (SPEC, "blocks.1.feed_forward_norm.scale", _FEED_FORWARD),
    "head": (SPEC, "final_norm.scale", ["language_model_head.weight"]),
    "tied head": (TIED, "final_norm.scale", ["token_embedding.weight"]),
    "down": (SPEC, _FEED_FORWARD[1], ["blocks.1.feed_forward.down.weight"]),
}
"""Where channels can be loud: the model, the weight that makes them, and those that read them."""


def with_loud_channels(place, gain, column, channels=(7,)):
    """A Spec and its arrays, with the channels times `gain` and their columns times `column`."""
    spec, maker, readers = PLACES[place]
    arrays = drawn(spec)
    arrays[maker][list(channels)] *= gain
    for reader in readers:
        arrays[reader][:, list(channels)] *= column
    return spec, arrays
