"""Draw a figure. Text goes through ElementTree, so a name from the user's files stays text."""

import math
import textwrap
from collections.abc import Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element, SubElement, tostring

from lowering.tools.viewer.figure import Box, Figure, Frame
from lowering.tools.viewer.geometry import BOX_LINE, Rectangle, Route, lay_out
from lowering.tools.viewer.wording import printable

_MARGIN, _LINE, _LETTER, _NARROWEST = 32, 19, 6.6, 760
_STACK_OFFSET = 5

Caption = tuple[str, str]
"""A style, and a line of text."""


def page_file(name: str) -> str:
    return files("lowering.tools.viewer").joinpath("page", name).read_text("utf-8")


def embedded_svg(figure: Figure) -> str:
    """For the page, which has the styles and the captions itself."""
    drawing, width, height = _drawing(figure)
    root = _root(width, height)
    root.append(drawing)
    return tostring(root, "unicode")


def standalone_svg(figure: Figure, captions: Sequence[Caption]) -> str:
    drawing, drawn_width, height = _drawing(figure)
    width = max(drawn_width, _NARROWEST)
    room = int((width - 2 * _MARGIN) / _LETTER)
    lines = [(style, line) for style, text in captions for line in textwrap.wrap(text, room)]
    top = len(lines) * _LINE + _LINE
    root = _root(width, top + height)
    SubElement(root, "style").text = page_file("figure.css")
    _rectangle(root, Rectangle(0, 0, width, top + height), "paper", 12)
    for index, (style, line) in enumerate(lines):
        _text(root, line, f"caption {style}", _MARGIN, _MARGIN + index * _LINE)
    SubElement(root, "g", transform=f"translate({(width - drawn_width) / 2:g} {top})").append(
        drawing
    )
    return tostring(root, "unicode")


def _root(width: float, height: float) -> Element:
    size = {"width": f"{width:g}", "height": f"{height:g}", "viewBox": f"0 0 {width:g} {height:g}"}
    return Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "class": "figure", **size})


def _drawing(figure: Figure) -> tuple[Element, float, float]:
    geometry = lay_out(figure)
    drawing = Element("g", transform=f"translate({_MARGIN} {_MARGIN})")
    for index, (frame, area) in enumerate(zip(figure.frames, geometry.frames, strict=True)):
        _frame(SubElement(drawing, "g", {"class": "frame", "data-frame": str(index)}), frame, area)
    for link, route in zip(figure.links, geometry.routes, strict=True):
        ends = {"data-tail": str(link.tail), "data-head": str(link.head)}
        _link(SubElement(drawing, "g", {"class": f"link {link.kind}", **ends}), route)
    # Headings go over the links that pass them.
    for frame, area in zip(figure.frames, geometry.frames, strict=True):
        _heading(drawing, frame, area)
    for index, (box, area) in enumerate(zip(figure.boxes, geometry.boxes, strict=True)):
        group = SubElement(drawing, "g", {"class": f"box {box.kind}", "data-box": str(index)})
        _box(group, box, area)
    return drawing, geometry.width + 2 * _MARGIN, geometry.height + 2 * _MARGIN


def _frame(group: Element, frame: Frame, area: Rectangle) -> None:
    for depth in (2, 1, 0) if frame.stacked else (0,):
        shift = depth * _STACK_OFFSET
        _rectangle(group, area._replace(x=area.x + shift, y=area.y + shift), "card", 12)


def _heading(parent: Element, frame: Frame, area: Rectangle) -> None:
    _text(parent, frame.title, "heading", area.x + 4, area.y - 10)
    if frame.detail:
        width = len(frame.detail) * 7 + 16
        badge = Rectangle(area.x + area.width - width + 14, area.y - 11, width, 22)
        _rectangle(parent, badge, "badge", 11)
        _text(parent, frame.detail, "count", badge.x + width / 2, area.y)


def _link(group: Element, route: Route) -> None:
    start, *rest = (f"{x:.1f},{y:.1f}" for x, y in route.curve)
    SubElement(group, "path", d=f"M{start}C{' '.join(rest)}")
    (x, y), (tip_x, tip_y) = route.curve[-1], route.tip
    angle = math.atan2(tip_y - y, tip_x - x)
    across_x, across_y = -3.5 * math.sin(angle), 3.5 * math.cos(angle)
    corners = (x + across_x, y + across_y), route.tip, (x - across_x, y - across_y)
    SubElement(group, "polygon", points=" ".join(f"{x:.1f},{y:.1f}" for x, y in corners))


def _box(group: Element, box: Box, area: Rectangle) -> None:
    _rectangle(group, area, "shape", area.height / 2 if box.kind == "port" else 7)
    x, y = area.x + area.width / 2, area.y + area.height / 2
    top = y - BOX_LINE * len(box.lines) // 2
    _text(group, box.title, "title", x, top)
    for number, line in enumerate(box.lines, 1):
        _text(group, line, "detail", x, top + number * BOX_LINE)


def _rectangle(parent: Element, area: Rectangle, style: str, radius: float) -> None:
    sizes = {name: f"{size:.1f}" for name, size in area._asdict().items()}
    SubElement(parent, "rect", {"class": style, "rx": f"{radius:g}", **sizes})


def _text(parent: Element, text: str, style: str, x: float, y: float) -> None:
    where = {"x": f"{x:.1f}", "y": f"{y:.1f}", "dy": "0.35em"}
    SubElement(parent, "text", {"class": style, **where}).text = printable(text)
