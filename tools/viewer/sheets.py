"""One block's nodes as a picture, with its first loop beside a later one."""

# ruff: noqa: RUF001 - the pictures are set with real signs and dashes

from collections.abc import Iterator

from lowering.spec import Spec
from lowering.tools.viewer.figure import Box, Figure, Frame, Link, LinkKind
from lowering.tools.viewer.parts import kind_of
from lowering.tools.viewer.snapshot import Node, Place, Step, Tensor
from lowering.tools.viewer.structure import block_of, by_place, name_in_block

Sheet = tuple[Figure, list[Node | Tensor]]
"""A figure, and what each box stands for. The figure names no block, so blocks can share it."""


def sheets(step: Step, spec: Spec) -> Iterator[tuple[Place | None, Sheet]]:
    """A sheet for each block of each later loop, or of the only one. None is the model's ends."""
    places = by_place(step)
    yield None, _sheet([places[None]], (), spec.model_width)
    for loop in range(spec.loop_count > 1, spec.loop_count):
        loops = sorted({0, loop})
        later = "Loop 2" if spec.loop_count == 2 else "Later loop"
        frames = (Frame("Loop 1"), Frame(later)) if loop else ()
        for block in range(spec.block_count):
            columns = [places[Place(shown, block)] for shown in loops]
            yield (
                Place(loop, block),
                _sheet(columns, frames if all(columns) else (), spec.model_width),
            )


def _sheet(columns: list[list[Node]], frames: tuple[Frame, ...], model_width: int) -> Sheet:
    boxes: list[Box] = []
    meanings: list[Node | Tensor] = []
    links: dict[Link, None] = {}
    sources: dict[str, int] = {}

    def add(box: Box, meaning: Node | Tensor) -> int:
        boxes.append(box)
        meanings.append(meaning)
        return len(boxes) - 1

    for column, nodes in enumerate(columns):
        frame = column if frames else None
        for node in nodes:
            here = add(Box(kind_of(node), node.op, _detail(node), frame), node)
            for tensor in node.inputs:
                if tensor.name not in sources and (box := _entry(tensor, node, model_width)):
                    sources[tensor.name] = add(box._replace(frame=frame), tensor)
                if (tail := sources.get(tensor.name)) is None:
                    continue
                crosses = boxes[tail].frame != frame
                if crosses and tensor.role == "weight":
                    boxes[tail] = boxes[tail]._replace(frame=None)
                links[Link(tail, here, _link_kind(tensor, crosses))] = None
            for tensor in node.outputs:
                if tensor.is_block_output or tensor.name == "logits":
                    title = "output" if node.place else tensor.name
                    links[Link(here, add(Box("port", title, "", frame), tensor))] = None
                elif tensor.name:
                    sources[tensor.name] = here
    shared = tuple(index for index, box in enumerate(boxes) if frames and box.frame is None)
    return Figure(tuple(boxes), tuple(links), frames, between=shared), meanings


def _link_kind(tensor: Tensor, between_loops: bool) -> LinkKind:
    if tensor.role == "weight":
        return "weight"
    by_head = tensor.is_float and len(tensor.shape or ()) == 4
    return "cache" if by_head and (between_loops or tensor.role == "input") else "flow"


def _entry(tensor: Tensor, reader: Node, model_width: int) -> Box | None:
    """The box for what comes from outside. Masks, angles and constants would only be clutter."""
    if tensor.role == "weight":
        shape = " × ".join(map(str, tensor.shape or ()))
        # A target may fuse the next block's first norm into this block's last sum.
        ahead = reader.place and block_of(tensor) == reader.place.block + 1
        title = f"next {name_in_block(tensor)}" if ahead else name_in_block(tensor)
        return Box("weight", title, f"{tensor.dtype}  {shape}")
    if tensor.role == "input":
        if tensor.is_float:
            return Box("cache", f"past {name_in_block(tensor)}", tensor.dtype)
        return None if reader.place else Box("port", tensor.name)
    if tensor.role == "computed" and (tensor.shape or ())[-1:] == (model_width,):
        return Box("port", "input" if reader.place else tensor.name)
    return None


def _detail(node: Node) -> str:
    if node.is_attention and node.domain:
        return f"window of {node.window}" if node.window else "whole context"
    shape = node.outputs[0].shape or ()
    return " × ".join([str(size) for size in shape if isinstance(size, int)])
