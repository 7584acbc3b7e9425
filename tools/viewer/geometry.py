"""Where a figure's boxes and links go. Graphviz is given sizes, and never any text."""

import json
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import pygraphviz

from lowering.tools.viewer.figure import Box, Figure

BOX_LINE = 15
_POINTS_PER_INCH = 72
_TITLE_LETTER, _DETAIL_LETTER = 7.8, 5.9  # generous widths, as the reader's font is unknown
_FRAME_MARGIN, _FRAME_GAP = 18, 14

Point = tuple[float, float]


class Rectangle(NamedTuple):
    x: float
    y: float
    width: float
    height: float


class Route(NamedTuple):
    curve: list[Point]
    """A start, and then three points for each cubic Bézier segment."""
    tip: Point
    """Where the arrow, which starts at the curve's end, points."""


@dataclass(frozen=True)
class Geometry:
    width: float
    height: float
    boxes: list[Rectangle]
    frames: list[Rectangle]
    routes: list[Route]


def lay_out(figure: Figure) -> Geometry:
    laid = json.loads(_graph(figure).draw(format="json0", prog="dot"))
    _, _, width, height = map(float, laid["bb"].split(","))
    objects = {found["name"]: found for found in laid.get("objects", ())}
    edges = {found.get("id"): found for found in laid.get("edges", ())}
    clusters = [objects[f"cluster{i}"]["bb"].split(",") for i in range(len(figure.frames))]
    # Graphviz is as happy with the mirror image, but the first loop belongs on the left.
    mirrored = bool(clusters) and float(clusters[0][0]) > float(clusters[-1][0])

    def point(text: str) -> Point:
        x, y = map(float, text.split(",")[-2:])
        return width - x if mirrored else x, height - y

    def box(found: dict[str, Any], size: Point) -> Rectangle:
        x, y = point(found["pos"])
        return Rectangle(x - size[0] / 2, y - size[1] / 2, *size)

    def frame(corners: list[str]) -> Rectangle:
        (x, bottom), (other_x, top) = point(",".join(corners[:2])), point(",".join(corners[2:]))
        return Rectangle(min(x, other_x), top, abs(x - other_x), bottom - top)

    def route(found: dict[str, Any]) -> Route:
        tip, *curve = found["pos"].split()
        points = list(map(point, curve))
        return Route(points[::-1] if tip.startswith("s") else points, point(tip))

    return Geometry(
        width,
        height,
        [box(objects[str(i)], _size(b, figure.roomy)) for i, b in enumerate(figure.boxes)],
        list(map(frame, clusters)),
        [route(edges[f"link{i}"]) for i in range(len(figure.links))],
    )


def _size(box: Box, roomy: bool) -> Point:
    capitals, longest = sum(map(str.isupper, box.title)), max(map(len, box.lines), default=0)
    text = max((len(box.title) + 0.4 * capitals) * _TITLE_LETTER, longest * _DETAIL_LETTER)
    if roomy:
        return text + 24, 48
    return text + 16, (36 if box.detail else 24) + BOX_LINE * len(box.steps)


def _graph(figure: Figure) -> Any:
    gaps = {"nodesep": 0.35, "ranksep": 0.42} if figure.roomy else {"nodesep": 0.2, "ranksep": 0.34}
    graph = pygraphviz.AGraph(directed=True, strict=False, newrank="true", **gaps)
    graph.node_attr.update(shape="box", fixedsize="true", label="")
    graph.edge_attr.update(arrowsize=0.6)
    for index, box in enumerate(figure.boxes):
        width, height = (size / _POINTS_PER_INCH for size in _size(box, figure.roomy))
        graph.add_node(index, width=width, height=height)
    for frame in range(len(figure.frames)):
        members = [index for index, box in enumerate(figure.boxes) if box.frame == frame]
        # The outer cluster is not drawn. It keeps the frames apart.
        outer = graph.add_subgraph(members, f"cluster_around{frame}", margin=_FRAME_GAP)
        outer.add_subgraph(members, f"cluster{frame}", margin=_FRAME_MARGIN)
    for row in figure.rows:
        graph.add_subgraph(row, rank="same")
        graph.add_edges_from(pairwise(row[2:]), style="invis")

    graph.add_subgraph(figure.between, "cluster_between", margin=_FRAME_MARGIN)
    graph.add_edges_from(pairwise(figure.between), style="invis", weight=8)

    # Within a row, Graphviz puts an edge's tail to the left of its head.
    leftwards = {(right, left) for row in figure.rows for left, right in pairwise(row)}
    for index, (tail, head, kind) in enumerate(figure.links):
        together = figure.boxes[tail].frame == figure.boxes[head].frame
        options = {"id": f"link{index}", "weight": 4 if kind == "flow" else 1}
        if figure.roomy and kind == "flow" and not together:
            options["minlen"] = 2  # room for the frame's edge and its heading
        if (tail, head) in leftwards:
            graph.add_edge(head, tail, dir="back", **options)
        else:
            graph.add_edge(tail, head, **options)
    return graph
