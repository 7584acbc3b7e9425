"""Numbers and names, as the pictures spell them."""

# ruff: noqa: RUF001, RUF002 - the pictures are set with real signs and dashes

from collections.abc import Iterable
from itertools import groupby

from rich.filesize import decimal

from lowering.ops.traits import Cost
from lowering.tools.viewer.snapshot import Tensor

_MOST_RANGES = 4


def size_of(weights: Iterable[Tensor]) -> str:
    return decimal(sum(weight.stored_bytes for weight in weights))


def count(number: int) -> str:
    """39794696320 -> 39.8 G"""
    for prefix, unit in (("T", 10**12), ("G", 10**9), ("M", 10**6), ("k", 10**3)):
        if number >= unit:
            return f"{number / unit:.1f} {prefix}"
    return str(number)


def operations(cost: Cost) -> str:
    growing = f" + {count(cost.per_context_token)} × context" if cost.per_context_token else ""
    return count(cost.fixed) + growing


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """("Block", [0, 1, 2, 5]) -> Blocks 0–2, 5"""
    ordered = sorted(set(numbers))
    runs = [[n for _, n in run] for _, run in groupby(enumerate(ordered), lambda p: p[1] - p[0])]
    ranges = [f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(ranges) > _MOST_RANGES:
        ranges[2:-1] = ["…"]
    return f"{noun}{'s' * (len(ordered) > 1)} {', '.join(ranges)}"


def printable(text: str) -> str:
    """XML cannot hold control characters, nor UTF-8 the stray bytes of a file's name."""
    return "".join(letter if letter.isprintable() else "\ufffd" for letter in text)
