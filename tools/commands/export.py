"""`export-onnx`, and `lowering export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from lowering.choices import Precision, TargetName
from lowering.tools.commands.options import Loops, Revision, Source, WindowPolicy
from lowering.tools.commands.streams import tell


def export(
    source: Source,
    out: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The folder to write.")],
    target: Annotated[
        TargetName,
        Option(help="cpu, cuda: our kernels. ort: plain onnxruntime. onnx: any runtime."),
    ] = "cpu",
    precision: Annotated[
        Precision, Option(help="How weights are stored. keep: as the source stores them.")
    ] = "keep",
    calibrate: Annotated[
        bool, Option("--calibrate", help="Quantize more exactly, on text that the model writes.")
    ] = False,
    calibration_text: Annotated[
        Path | None, Option(metavar="FILE", help="Calibrate on this UTF-8 text.")
    ] = None,
    window_policy: WindowPolicy = "exact",
    random_weights: Annotated[
        int | None, Option(metavar="SEED", help="Use seeded random weights, not the source's.")
    ] = None,
    revision: Revision = None,
    loops: Loops = None,
    force: Annotated[bool, Option("--force", help="Replace an earlier export's files.")] = False,
) -> None:
    """Export a checkpoint as an ONNX model."""
    from rich.console import Console
    from rich.filesize import decimal
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    from lowering.exporting import exporter

    console = Console(stderr=True)
    columns = "{task.description}", BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task, stage, size = bar.add_task(""), "", 0

    def show(doing: str, done: int, total: int) -> None:
        nonlocal stage
        bar.start()  # not sooner, as downloads draw bars of their own
        if doing != stage:
            bar.reset(task, description=(stage := doing))
        bar.update(task, completed=done, total=total)

    def show_writing(written: int, total: int) -> None:
        nonlocal size
        show("Writing weights", written, size := total)

    try:
        exporter.export(
            source,
            out,
            target,
            precision,
            window_policy,
            force=force,
            random_weights=random_weights,
            revision=revision,
            loops=loops,
            calibrate=calibrate,
            calibration_text=calibration_text,
            progress=show_writing,
            calibration_progress=show,
        )
    finally:
        bar.live.stop()
    tell(f"Wrote {out}, with {decimal(size)} of weights.")
