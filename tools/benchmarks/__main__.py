"""Run the benchmark, and write the docs' performance page and its chart from the results."""

import json
import platform
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from lowering.ops.library import instruction_sets
from lowering.tools.benchmarks import families, speed, whole_jobs
from lowering.tools.benchmarks.models import Models
from lowering.tools.benchmarks.page import update_page

_SECTIONS: dict[str, Callable[[Models, int], Any]] = {
    "main": partial(speed.main_table, prompt=512),
    "long": partial(speed.main_table, prompt=4096),
    "eight": speed.short_runs,
    "families": families.family_table,
    "shapes": speed.other_shapes,
    "genai": speed.in_genai,
    "export": whole_jobs.exporting,
    "text": whole_jobs.writing_text,
    "draft": whole_jobs.drafting,
}


def main(
    work: Annotated[Path, typer.Argument(help="Keeps the models (70 GB) and the results.")],
    sections: Annotated[
        list[str] | None,
        typer.Argument(help=f"Of {', '.join(_SECTIONS)}. By default, those with no results yet."),
    ] = None,
    rounds: int = 3,
    ik_llama: Annotated[Path | None, typer.Option(help="ik_llama.cpp's llama-bench.")] = None,
    openvino: Annotated[
        Path | None, typer.Option(help="An environment with openvino-genai and optimum-intel.")
    ] = None,
    docs: Annotated[Path | None, typer.Option(help="Where to write the page and its data.")] = None,
    processor: Annotated[str, typer.Option(help="What the page calls it.")] = platform.machine(),
) -> None:
    """Measure, and keep each section's results in WORK as JSON."""
    if unknown := set(sections or ()) - set(_SECTIONS):
        raise typer.BadParameter(f"there is no section {', '.join(sorted(unknown))}")
    work.mkdir(parents=True, exist_ok=True)
    files = {name: work / f"{name}.json" for name in _SECTIONS}
    method = {"rounds": rounds, "processor": processor, "kernels": instruction_sets()[0]}
    for name in sections or [name for name in _SECTIONS if not files[name].exists()]:
        results = _SECTIONS[name](Models(work, ik_llama, openvino), rounds)
        files[name].write_text(json.dumps(method | {"results": results}, indent=1))
    if docs:
        update_page(
            docs, {name: json.loads(f.read_bytes()) for name, f in files.items() if f.exists()}
        )


if __name__ == "__main__":
    typer.run(main)
