"""A picture before it is laid out. Figures that are equal share one layout and one drawing."""

from typing import Literal, NamedTuple

BoxKind = Literal["op", "attention", "loop", "weight", "cache", "port", "fault"]
LinkKind = Literal["flow", "weight", "cache"]


class Box(NamedTuple):
    kind: BoxKind
    title: str
    detail: str = ""
    frame: int | None = None
    """Its frame's place in the figure's."""
    steps: tuple[str, ...] = ()
    """What a fused node does, a line for each, under the detail."""

    @property
    def lines(self) -> list[str]:
        return [line for line in (self.detail, *self.steps) if line]


class Link(NamedTuple):
    tail: int
    head: int
    kind: LinkKind = "flow"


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
    between: tuple[int, ...] = ()
    """Boxes that stand in one column between the frames, from the top down."""
    roomy: bool = False
