"""The width splits into heads, the heads into groups, and each head into rotary pairs."""

from collections.abc import Iterator

from lowering.errors import Fault
from lowering.passes.checks.settings import Settings
from lowering.passes.checks.validate_sizes import LIMITS


def validate_heads(settings: Settings) -> Iterator[Fault]:
    fault = settings.fault
    width = settings.size("model_width")
    query_heads = settings.size("query_head_count")
    key_value_heads = settings.size("key_value_head_count")

    if query_heads and key_value_heads and query_heads % key_value_heads:
        yield fault("{query_head_count} is not a multiple of {key_value_head_count}")

    if head_width := settings.size("head_width"):
        if head_width % 2:
            yield fault("{head_width} is odd, but rotary embeddings turn pairs of channels")
    elif width and query_heads and settings.values.get("head_width", 0) is None:
        if width % query_heads:
            yield fault(
                "{model_width} is not a multiple of {query_head_count}, "
                "and no {head_width:name} is given"
            )
        elif width <= LIMITS["model_width"] and width // query_heads > LIMITS["head_width"]:
            yield fault(
                "{model_width} / {query_head_count} is over the head width's "
                f"limit of {LIMITS['head_width']}"
            )
        elif width // query_heads % 2:
            yield fault(
                "{model_width} / {query_head_count} is an odd head width "
                f"({width // query_heads}), but rotary embeddings turn pairs of channels"
            )
