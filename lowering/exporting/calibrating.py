"""The stage before a calibrated export: finding its text, and room for its work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from lowering.exporting.calibration_text import completed, text_shape, users_texts
from lowering.exporting.job import Job
from lowering.exporting.writer import weight_bytes
from lowering.ops.library import instruction_sets
from lowering.quantizer.calibration import Calibration
from lowering.runtime.session import Session
from lowering.storage.staging import scratch_beside

CalibrationProgress = Callable[[str, int, int], None]
"""Is told what is being done, how much of it is done, and its total."""


@contextmanager
def calibrated(
    job: Job, out: Path, text_file: Path | None, progress: CalibrationProgress
) -> Iterator[Job]:
    """Give the same job with a calibration. What its target would refuse is refused first."""
    spec = job.spec
    # Room for the export, for a first one that writes the text, and for a byte for each code.
    size = 2 * weight_bytes(job.lowered()) + spec.decoder().parameter_count()
    shape = text_shape(spec.model_width, spec.maximum_context)
    with scratch_beside(out, size) as scratch:
        job.write_text_files(scratch)
        texts = users_texts(text_file, scratch, shape, spec.vocabulary_size) if text_file else []

        def author() -> Session:
            first = replace(job, target="cpu" if instruction_sets() else "ort")
            first.write(scratch / "first", False, partial(progress, "Rounding"), lambda: None)
            return Session(scratch / "first")

        ids = completed(texts, shape, author, partial(progress, "Writing text"))
        yield replace(job, calibration=Calibration(ids, scratch, partial(progress, "Calibrating")))
