"""The docs' performance page, from the benchmark's results. Its words are in page.md.jinja."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2

from lowering.ops.library import instruction_sets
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
            ours: Rates = rows[precision, prompt]["lowering"]
            peer, theirs = best_peer(rows[precision, prompt], measure)
            case = f"prompt {prompt}" if measure == "prompt" else f"decode at {prompt}"
            yield Cell(precision, case, ours[measure], peer, theirs, goal, ours[f"{measure}_limit"])


def write_page(docs: Path, results: Mapping[str, Any], processor: str) -> None:
    cells = list(_cells(results["main"]["results"]))
    ratios: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for cell in cells:
        ratios[cell.case][cell.precision] = cell.ours / cell.theirs
    (docs / "performance.svg").write_text(draw_chart(ratios), "utf-8")

    text = Path(__file__).with_name("page.md.jinja").read_text("utf-8")
    template = jinja2.Template(text, trim_blocks=True, undefined=jinja2.StrictUndefined)
    page = template.render(
        **{name: section["results"] for name, section in results.items()},
        rounds={name: section["rounds"] for name, section in results.items()},
        cells=cells,
        best_peer=best_peer,
        version=version,
        peers=peers,
        processor=processor,
        instruction_set=instruction_sets()[0],
    )
    (docs / "performance.md").write_text(page + "\n", "utf-8")
    (docs / "performance.json").write_text(json.dumps(results, indent=1) + "\n", "utf-8")
