"""Which tensors are trained."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from lowering.errors import LoweringError, refuse


def matching(names: Mapping[str, str], trainable: str | Iterable[str]) -> dict[str, str]:
    """Keep the weights whose names in the source match a pattern.

    `names` maps the spec's name for each weight to the source's.
    """
    patterns = [trainable] if isinstance(trainable, str) else trainable
    patterns = list(patterns) if isinstance(patterns, Iterable) else []
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise LoweringError(f"trainable ({trainable!r}) is not a pattern or a list of patterns")
    found = {
        pattern: {name for name, stored in names.items() if fnmatchcase(stored, pattern)}
        for pattern in patterns
    }
    example = names["blocks.0.attention.query.weight"]
    refuse(
        "trainable",
        (
            f"{pattern!r} matches no tensor; a pattern covers a whole name, such as {example}, "
            "with * for any text"
            for pattern, matches in found.items()
            if not matches
        ),
    )
    chosen = set().union(*found.values())
    return {name: stored for name, stored in names.items() if name in chosen}
