"""A picture before it is laid out. Figures that are equal share one layout and one drawing."""

from typing import Literal, NamedTuple

BoxKind = Literal["op", "attention", "loop", "weight", "cache", "port", "fault"]
LinkKind = Literal["flow", "weight", "cache", "carry"]


class Box(NamedTuple):
    kind: BoxKind
    title: str
    detail: str = ""
    frame: int | None = None
    """Its frame's place in the figure's."""


class Link(NamedTuple):
    tail: int
    head: int
    kind: LinkKind = "flow"
    """A "carry" leads back up the page, from the end of some blocks to the start of others."""


class Frame(NamedTuple):
    title: str
    detail: str = ""
    stacked: bool = False
    """Whether it stands for several blocks."""


class Figure(NamedTuple):
    boxes: tuple[Box, ...]
    links: tuple[Link, ...]
    frames: tuple[Frame, ...] = ()
    rows: tuple[tuple[int, ...], ...] = ()
    """Boxes that stand level with each other, from left to right."""
    roomy: bool = False
