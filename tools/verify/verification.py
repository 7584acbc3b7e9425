"""The steps of a verification, in order."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from threadpoolctl import threadpool_limits

from lowering.errors import refuse
from lowering.machine import thread_count
from lowering.model.decoder import Decoder
from lowering.model.spec import BaseSpec
from lowering.paths import user_path
from lowering.readers.family import families_with_chosen_loops
from lowering.readers.loading import open_source, source_weights, stored_spec, with_loops
from lowering.readers.validation import validated_spec
from lowering.storage.integrity import missing_files
from lowering.storage.manifest import MODEL_FILE, Manifest, read_manifest
from lowering.text.files import reading
from lowering.tools.verify.activation_store import ActivationStore
from lowering.tools.verify.claims import manifest_faults, manifest_notes
from lowering.tools.verify.comparison import LOGIT_ROWS, Comparison
from lowering.tools.verify.files import changed_side_files, damaged_model_files
from lowering.tools.verify.operations import Operations, runs
from lowering.tools.verify.probe import Probe, choose_probe
from lowering.tools.verify.products import quantized_products
from lowering.tools.verify.quality import measure_quality
from lowering.tools.verify.reference import Reference, Stage, unknown_parts
from lowering.tools.verify.report import Check, Coverage, Fault, Place, Report, Window
from lowering.tools.verify.rounding import Floats, Rounding
from lowering.tools.verify.stored import Stored, stored_weights
from lowering.tools.verify.text import compare_text
from lowering.tools.verify.tracing import LOGITS, run_export
from lowering.tools.verify.weight_errors import check_weight, shape_faults
from lowering.weights.lazy import FLOAT16, FLOAT32, Weight

Progress = Callable[[str], None]


# A damaged export may hold anything. What overflows fails its check, and needs no warning too.
@np.errstate(all="ignore")
def verify(
    folder: str | os.PathLike[str],
    source: str | os.PathLike[str] | BaseSpec,
    *,
    text: Path | None = None,
    tokens: int | None = None,
    random_weights: int | None = None,
    revision: str | None = None,
    provider: str | None = "cpu",
    threads: int | None = None,
    progress: Progress = lambda doing: None,
) -> Report:
    """A wrong export gives a report with faults. Unusable input raises a LoweringError."""
    folder = user_path(folder)
    manifest = read_manifest(folder)
    refuse(folder, missing_files(folder, manifest))
    opened, spec = open_source(source, revision=revision)
    claimed = stored_spec(folder, manifest)
    if spec.architecture == claimed.architecture in families_with_chosen_loops():
        spec = validated_spec(with_loops(opened, claimed.decoder().loop_count).config)
    decoder = spec.decoder()
    unknown = unknown_parts(decoder)
    refuse(opened.config.origin, (f"verify has no reference for the part {n}" for n in unknown))
    weights = source_weights(opened, spec, random_weights)
    with reading(folder / MODEL_FILE):
        model = ir.load(folder / MODEL_FILE)
    progress("Checking the files")
    damaged = list(damaged_model_files(folder, manifest, model.graph))
    findings = [
        *manifest_notes(manifest, claimed, spec, weights),
        *manifest_faults(manifest, claimed, decoder),
        *changed_side_files(folder, manifest),
        *compare_text(folder, manifest, opened.text()),
    ]
    probe = choose_probe(folder, spec, text and user_path(text), tokens)
    try:
        report = _check_numbers(
            folder, manifest, model, decoder, weights, probe, provider, threads, progress
        )
    except Exception:
        # In damaged files, numbers only show where the damage is, and they can fail in any way.
        if not damaged:
            raise
        report = Report(faults=[])
    opened.close()
    faults = [*report.faults, *(one for one in findings if isinstance(one, Fault))]
    return report.model_copy(
        update={
            "faults": faults or [Fault(message=message) for message in damaged],
            "notes": [one for one in findings if isinstance(one, str)],
            "damaged_files": damaged,
        }
    )


def _check_numbers(
    folder: Path,
    manifest: Manifest,
    model: ir.Model,
    decoder: Decoder,
    weights: Mapping[str, Weight],
    probe: Probe,
    provider: str | None,
    threads: int | None,
    progress: Progress,
) -> Report:
    with reading(folder / MODEL_FILE):
        stored = stored_weights(folder, model.graph, decoder.weight_shapes())
    if faults := list(shape_faults(decoder.parameters, stored)):
        return Report(faults=faults)

    places = [Place(visit.loop, visit.block) for visit in decoder.visits()]
    matrices = [name for name, one in decoder.parameters.items() if one.role.is_matrix]
    with ActivationStore() as store, threadpool_limits(thread_count(threads)):
        progress("Running the export")
        greedy = run_export(folder, provider, threads, model, places, probe, store)
        weight_checks = []
        for name, one in decoder.parameters.items():
            progress(f"Checking {name}")
            made = manifest.precision, manifest.calibrated
            weight_checks.append(check_weight(one, weights[name], stored[name], *made))
        faults = _faults(weight_checks)
        if isinstance(greedy, Fault):
            return Report(faults=[*faults, greedy], weights=weight_checks)

        ids = probe.prompt + greedy[:-1]
        held_weights = {name: held.weight for name, held in stored.items()}
        products = quantized_products(matrices, weights, stored)
        decoded = Reference(decoder, Operations(held_weights, products=products))
        rounding = _rounding(model.graph, stored, matrices, manifest.interface.provider)
        comparison = Comparison(decoded, rounding, probe, store)
        arithmetic, coverage = _check_arithmetic(comparison, ids, progress)
        logits = _paired_logits(Reference(decoder, Operations(weights)), ids, store, progress)
        return Report(
            faults=faults + _faults(arithmetic),
            weights=weight_checks,
            arithmetic=arithmetic,
            coverage=coverage,
            quality=measure_quality(logits, probe, greedy),
        )


def _faults(checks: Iterable[Check]) -> list[Fault]:
    return [fault for check in checks for fault in check.faults()]


def _rounding(
    graph: ir.Graph, stored: Mapping[str, Stored], matrices: list[str], provider: str
) -> Rounding:
    """Products round as coarsely as the narrowest matrix lets them."""
    bits = min(
        8 if held.code_bits else 12 if held.weight.dtype.itemsize == 2 else 19
        for held in stored.values()
    )
    half = any(value.dtype == ir.DataType.FLOAT16 for value in graph.inputs)
    activations = _activation_type([stored[n] for n in matrices]) if provider == "cuda" else FLOAT32
    return Rounding(bits, np.float16 if half else np.float32, activations)


def _activation_type(matrices: list[Stored]) -> np.dtype[Any]:
    """By the weights, so that a graph which computes in too few bits cannot excuse itself."""
    if any(held.code_bits for held in matrices):
        return FLOAT16
    dtype, *others = {held.weight.dtype for held in matrices}
    return FLOAT32 if others else dtype


def _check_arithmetic(
    comparison: Comparison, ids: list[int], progress: Progress
) -> tuple[list[Check], Coverage]:
    decoder = comparison.decoded.decoder
    checks, resolved = [comparison.embedding(ids)], Counter[int]()
    for visit in decoder.visits():
        progress(f"Checking {(place := Place(visit.loop, visit.block))}")
        check, edge = comparison.block(ids, place)
        checks.append(check)
        if edge:
            checks.append(edge.check)
            resolved[edge.window] += edge.resolved
    checks += [comparison.head(), comparison.trimming()]
    return checks, _coverage(decoder, comparison.probe, resolved)


def _coverage(decoder: Decoder, probe: Probe, resolved: Counter[int]) -> Coverage:
    prompt = len(probe.prompt)
    windows = [
        Window(length=length, blocks=count, passed=prompt > length, resolved=resolved[length])
        for length, count in Counter(filter(None, decoder.windows())).items()
    ]
    return Coverage(
        prompt_tokens=prompt,
        text_tokens=probe.text_tokens,
        cached_steps=probe.steps,
        windows=windows,
        rope_switch=decoder.rope_switch,
    )


def _paired_logits(
    source: Reference, ids: list[int], store: ActivationStore, progress: Progress
) -> Iterator[tuple[Floats, Floats]]:
    """For each token: the source's logits, from its own weights throughout, and the export's."""
    x = source.embed(ids)
    for number, visit in enumerate(source.visits):
        progress(f"Running the source: {Place(visit.loop, visit.block)}")
        store.append(f"source.{number}", x)
        stage = Stage(source, number, ids, lambda earlier: store.read(f"source.{earlier}"))
        x = stage.output(stage.window)
    for run in runs(len(x), LOGIT_ROWS):
        yield from zip(source.logits(x[run]), store.read(LOGITS, run), strict=True)
