"""One block's nodes as a picture, with its first loop beside a later one."""

# ruff: noqa: RUF001 - the pictures are set with real signs and dashes

from collections.abc import Iterator, Mapping

from lowering.model.decoder import Decoder
from lowering.model.parts.gated_loop_attention import BLENDING, GATING
from lowering.ops.model.loop import GATED_RESIDUAL, LOOP_GATE
from lowering.tools.viewer.figure import Box, BoxKind, Figure, Frame, Link, LinkKind
from lowering.tools.viewer.snapshot import Node, Place, Step, Tensor
from lowering.tools.viewer.structure import block_of, by_place, name_in_block

Sheet = tuple[Figure, list[Node | Tensor]]
"""A figure, and what each box stands for. The figure names no block, so blocks can share it."""


def sheets(step: Step, decoder: Decoder) -> Iterator[tuple[Place | None, Sheet]]:
    """A sheet for each block of each later loop, or of the only one. None is the model's ends."""
    places, width, loop_count = by_place(step), decoder.embedding.width, decoder.loop_count
    casts = {node.outputs[0].name: node for node in step.nodes if node.casts_weight}
    yield None, _sheet([places[None]], (), width, casts)
    for loop in range(loop_count > 1, loop_count):
        loops = sorted({0, loop})
        later = "Loop 2" if loop_count == 2 else "Later loop"
        frames = (Frame("Loop 1"), Frame(later)) if loop else ()
        for block in range(len(decoder.blocks)):
            columns = [places[Place(shown, block)] for shown in loops]
            yield (
                Place(loop, block),
                _sheet(columns, frames if all(columns) else (), width, casts),
            )


def _sheet(
    columns: list[list[Node]],
    frames: tuple[Frame, ...],
    model_width: int,
    casts: Mapping[str, Node],
) -> Sheet:
    """A weight's Cast, by its output's name in `casts`, is drawn with the weight at each reader."""
    boxes: list[Box] = []
    meanings: list[Node | Tensor] = []
    links: dict[Link, None] = {}
    sources: dict[str, int] = {}

    def add(box: Box, meaning: Node | Tensor) -> int:
        boxes.append(box)
        meanings.append(meaning)
        return len(boxes) - 1

    def source(tensor: Tensor, reader: Node, frame: int | None) -> int | None:
        """The box that gives the tensor. A weight that both loops read moves between them."""
        cast = casts.get(tensor.name)
        weight = source(cast.inputs[0], reader, frame) if cast else None
        if tensor.name not in sources:
            if cast and weight is not None:
                sources[tensor.name] = add(_box(cast, frame), cast)
                links[Link(weight, sources[tensor.name], "weight")] = None
            elif box := _entry(tensor, reader, model_width):
                sources[tensor.name] = add(box._replace(frame=frame), tensor)
            else:
                return None
        found = sources[tensor.name]
        if (cast or tensor.role == "weight") and boxes[found].frame != frame:
            boxes[found] = boxes[found]._replace(frame=None)
        return found

    for column, nodes in enumerate(columns):
        frame = column if frames else None
        for node in (node for node in nodes if not node.casts_weight):
            here = add(_box(node, frame), node)
            for tensor in node.inputs:
                if (tail := source(tensor, node, frame)) is not None:
                    crosses = boxes[tail].frame != frame
                    kind = "weight" if tensor.name in casts else _link_kind(tensor, crosses)
                    links[Link(tail, here, kind)] = None
            for tensor in node.outputs:
                if tensor.is_block_output or tensor.name == "logits":
                    title = "output" if node.place else tensor.name
                    links[Link(here, port := add(Box("port", title, "", frame), tensor))] = None
                    if not node.place:  # a target may go on working on the embedding's output
                        sources[tensor.name] = port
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
        ahead = reader.place and block_of(tensor) not in (None, reader.place.block)
        title = f"next {name_in_block(tensor)}" if ahead else name_in_block(tensor)
        return Box("weight", title, f"{tensor.dtype}  {shape}")
    if tensor.role == "input":
        if tensor.is_float:
            return Box("cache", f"past {name_in_block(tensor)}", tensor.dtype)
        return None if reader.place else Box("port", tensor.name)
    if tensor.role == "computed" and (tensor.shape or ())[-1:] == (model_width,):
        return Box("port", "input" if reader.place else tensor.name)
    return None


def _box(node: Node, frame: int | None) -> Box:
    if not node.is_loop_attention:
        return Box(_kind(node), node.op, _detail(node), frame)
    steps = (
        f"local attention: {_reach(node)}",
        f"gate: {GATING.detail}",
        f"blend: {BLENDING.detail}",
    )
    return Box("loop", node.op, "global attention: loop 1's cache", frame, steps)


def _kind(node: Node) -> BoxKind:
    if node.op in (LOOP_GATE.name, GATED_RESIDUAL.name):
        return "loop"
    return "attention" if node.is_attention else "op"


def _reach(attention: Node) -> str:
    return f"window of {attention.window}" if attention.window else "whole context"


def _detail(node: Node) -> str:
    if node.is_attention and node.domain:
        return _reach(node)
    if node.op == "Cast" and node.outputs[0].dtype != "?":
        return f"to {node.outputs[0].dtype}"
    shape = node.outputs[0].shape or ()
    return " × ".join([str(size) for size in shape if isinstance(size, int)])
