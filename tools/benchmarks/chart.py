"""A bar chart of our speed over the best peer's, as SVG that follows light and dark."""

from collections.abc import Mapping
from html import escape

_STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
line { stroke: #1f2328; stroke-dasharray: 3 3 }
@media (prefers-color-scheme: dark) { text { fill: #e6edf3 } line { stroke: #e6edf3 } }
"""
_COLOURS = ("#4c8fd6", "#3fa779", "#dd8a33")
_LEFT, _WIDTH, _BAR, _TOP = 170, 430, 17, 34


def draw_chart(ratios: Mapping[str, Mapping[str, float]]) -> str:
    """`ratios` holds, for each case, a ratio for each precision."""
    unit = _WIDTH / max(max(case.values()) for case in ratios.values())
    shapes, y = [], _TOP
    for case, bars in ratios.items():
        middle = y + len(bars) * _BAR / 2 + 3
        shapes.append(
            f'<text x="{_LEFT - 10}" y="{middle}" text-anchor="end">{escape(case)}</text>'
        )
        for (name, ratio), colour in zip(bars.items(), _COLOURS, strict=False):
            end = _LEFT + ratio * unit
            shapes.append(
                f'<rect x="{_LEFT}" y="{y}" width="{ratio * unit:.0f}" height="{_BAR - 3}" '
                f'fill="{colour}"/>'
            )
            shapes.append(f'<text x="{end + 6:.0f}" y="{y + 12}">{ratio:.2f}x {name}</text>')
            y += _BAR
        y += 10
    peer = f"{_LEFT + unit:.0f}"
    shapes.append(f'<line x1="{peer}" y1="{_TOP - 8}" x2="{peer}" y2="{y}"/>')
    shapes.append(f'<text x="{peer}" y="{_TOP - 14}" text-anchor="middle">the best peer</text>')
    size = f'width="{_LEFT + _WIDTH + 90}" height="{y + 4}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size}>\n<style>{_STYLE}</style>'
    return "\n".join([head, *shapes, "</svg>\n"])
