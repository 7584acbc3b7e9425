"""The docs' performance page, from the benchmark's results. Its words are in page.md.jinja."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2

from lowering.tools.benchmarks.chart import draw_chart
from lowering.tools.measuring.timing import Rates, best_peer, peers

_CASES = [("prompt", 512), ("prompt", 4096), ("decode", 512), ("decode", 4096)]
_GOALS = {"keep": (1.15, 1.25, 1.05, 1.1), "int8": (2, 1.8, 1.15, 1.3), "int4": (1.6, 1.8, 1.25, 2)}


@dataclass(frozen=True)
class Cell:
    precision: str
    case: str
    ours: float
    peer: str
    theirs: float
    goal: float
    limit: float


def _cells(table: list[dict[str, Any]]) -> Iterator[Cell]:
    rows = {(row["precision"], row["prompt"]): row["engines"] for row in table}
    for precision, goals in _GOALS.items():
        for (measure, prompt), goal in zip(_CASES, goals, strict=True):
            if engines := rows.get((precision, prompt)):
                ours: Rates = engines["lowering"]
                case = f"prompt {prompt}" if measure == "prompt" else f"decode at {prompt}"
                peer, limit = best_peer(engines, measure), ours[f"{measure}_limit"]
                yield Cell(precision, case, ours[measure], *peer, goal, limit)


def update_page(docs: Path, measured: Mapping[str, Any]) -> None:
    """Write the page from these sections, and from its stored results for the others."""
    store = docs / "performance.json"
    sections = (json.loads(store.read_bytes()) if store.exists() else {}) | dict(measured)
    rows = [
        row for name in ("main", "long") if name in sections for row in sections[name]["results"]
    ]
    cells = list(_cells(rows))
    ratios: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for cell in cells:
        ratios[cell.case][cell.precision] = cell.ours / cell.theirs
    if ratios:
        (docs / "performance.svg").write_text(draw_chart(ratios), "utf-8")

    text = Path(__file__).with_name("page.md.jinja").read_text("utf-8")
    template = jinja2.Template(text, trim_blocks=True, undefined=jinja2.StrictUndefined)
    helpers = {"best_peer": best_peer, "version": version, "peers": peers}
    page = template.render(sections=sections, rows=rows, cells=cells, **helpers)
    (docs / "performance.md").write_text(page.rstrip() + "\n", "utf-8")
    store.write_text(json.dumps(sections, indent=1) + "\n", "utf-8")
