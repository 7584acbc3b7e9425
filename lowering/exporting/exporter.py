"""From a checkpoint or a Spec to an export's folder."""

import os
import warnings
from contextlib import ExitStack
from pathlib import Path

import onnx_ir as ir

from lowering.choices import Precision, TargetName, WindowPolicy, check_choice
from lowering.errors import LoweringError
from lowering.exporting.calibrating import CalibrationProgress, calibrated
from lowering.exporting.job import Job
from lowering.exporting.output_folder import check_destination
from lowering.exporting.writer import Progress
from lowering.model.builder import build_graph
from lowering.model.spec import BaseSpec
from lowering.ops.catalog import embed_bodies
from lowering.paths import user_path
from lowering.readers.loading import open_source, source_weights
from lowering.text.sampling_defaults import GENERATION_FILE, settings_not_applied


def export(
    source: str | os.PathLike[str] | BaseSpec,
    out: str | os.PathLike[str],
    target: TargetName = "cpu",
    precision: Precision = "keep",
    window_policy: WindowPolicy = "exact",
    *,
    force: bool = False,
    random_weights: int | None = None,
    revision: str | None = None,
    loops: int | None = None,
    calibrate: bool = False,
    calibration_text: str | os.PathLike[str] | None = None,
    progress: Progress = lambda written, total: None,
    calibration_progress: CalibrationProgress = lambda doing, done, total: None,
) -> Path:
    """Write `source` as an ONNX model in the folder `out`, or raise a LoweringError.

    `random_weights` is a seed. It takes the place of the source's weights, and a Spec or a lone
    config needs one. `force` replaces an earlier export's files in `out`, and no others.
    `revision` is a branch, tag or commit of a source on the hub. `loops` is for a model that can
    run any number. `calibrate` quantizes with error feedback, on text that the model writes.
    `calibration_text` names a file, and implies it.
    """
    check_choice("target", target, TargetName)
    check_choice("precision", precision, Precision)
    text_file = None if calibration_text is None else user_path(calibration_text)
    if (calibrate or text_file) and precision not in ("int8", "int4"):
        raise LoweringError(f"calibration needs the precision 'int8' or 'int4', not {precision!r}")
    folder = user_path(out)
    check_destination(folder, force)
    opened, spec = open_source(source, window_policy, revision, loops)
    text = opened.text()
    weights = source_weights(opened, spec, random_weights)
    job = Job(spec, weights, text, target, precision, window_policy)
    with ExitStack() as stack:
        if calibrate or text_file:
            job = stack.enter_context(calibrated(job, folder, text_file, calibration_progress))
        job.write(folder, force, progress, opened.close)
    if ignored := settings_not_applied(folder):
        warnings.warn(f"{GENERATION_FILE}: we do not apply {', '.join(ignored)}", stacklevel=2)
    return folder


def build(
    spec: BaseSpec, window_policy: WindowPolicy = "exact", *, random_weights: int = 0
) -> ir.Model:
    """Build a Spec's validated graph, before any pass. Its weights are drawn only when read."""
    opened, spec = open_source(spec, window_policy)
    model = build_graph(spec.decoder(), source_weights(opened, spec, random_weights))
    embed_bodies(model)
    return model
