"""What is drawn: a config, a checkpoint or an export, taken through the passes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from lowering import readers
from lowering.choices import Precision, TargetName
from lowering.errors import LoweringError, refuse
from lowering.model.builder import build_graph
from lowering.model.decoder import Decoder
from lowering.paths import user_path
from lowering.readers.loading import source_weights, stored_spec
from lowering.readers.validation import validated_spec
from lowering.storage.integrity import missing_files
from lowering.storage.manifest import MANIFEST_FILE, MODEL_FILE, read_manifest
from lowering.targets import TARGETS
from lowering.targets.pipeline import stages
from lowering.text.files import reading
from lowering.tools.viewer.snapshot import Step, snapshot
from lowering.tools.viewer.stand_ins import blank_weights, nearest_spec
from lowering.weights.lazy import BFLOAT16, FLOAT16, FLOAT32, Weight


@dataclass(frozen=True)
class ViewedModel:
    title: str
    decoder: Decoder
    target: TargetName
    precision: Precision
    steps: tuple[Step, ...]
    faults: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    stand_ins: frozenset[str] = frozenset()
    """The Spec's fields that replace faulty ones."""


def open_viewed_model(
    source: str,
    target: TargetName | None = None,
    precision: Precision | None = None,
    revision: str | None = None,
) -> ViewedModel:
    folder = user_path(source)
    with reading(source):
        is_export = (folder / MANIFEST_FILE).is_file()
    if not is_export:
        return _checkpoint(source, target or "cpu", precision or "keep", revision)
    if revision is not None:
        raise LoweringError(f"{source} is an export, and revision ({revision!r}) is for the hub")
    if target or precision:
        raise LoweringError(f"{source} is an export, so it has its target and precision already")
    return _export(folder)


def _checkpoint(
    source: str, target: TargetName, precision: Precision, revision: str | None
) -> ViewedModel:
    opened = readers.read(source, revision)
    config, faults = opened.config, []
    weights: Mapping[str, Weight] = {}
    try:
        spec = validated_spec(config)
        if opened.tensors and not opened.remote:
            weights = source_weights(opened, spec)
    except LoweringError as error:
        faults = str(error).splitlines()
    spec, stand_ins = nearest_spec(config)
    decoder = spec.decoder()
    weights = weights or blank_weights(decoder, config.weight_type)

    steps = []
    try:
        for step in _passes(decoder, weights, target, precision):
            steps.append(step)
    except LoweringError as error:
        faults += str(error).splitlines()
    notes = tuple(
        f"Drawn as if {config.names.get(field, field)} were {'unset' if new is None else new}."
        for field, new in stand_ins.items()
    )
    if config.faults:
        notes += ("Settings that are not supported are left out of the picture.",)
    title = _title(Path(source))
    return ViewedModel(
        title, decoder, target, precision, tuple(steps), tuple(faults), notes, frozenset(stand_ins)
    )


def _export(folder: Path) -> ViewedModel:
    manifest = read_manifest(folder)
    refuse(folder, missing_files(folder, manifest))
    precision, target = manifest.precision, manifest.target
    decoder = stored_spec(folder, manifest).decoder()
    with reading(folder / MODEL_FILE):
        written = snapshot(_read_model(folder / MODEL_FILE), MODEL_FILE, "The export's own graph.")

    # The source's type is not recorded. Where it was kept, the file's matrices still have it.
    stored = {weight.dtype for node in written.nodes for weight in node.weights}
    dtype = next((dtype for dtype in (BFLOAT16, FLOAT16) if dtype.name in stored), FLOAT32)
    replayed = _passes(decoder, blank_weights(decoder, dtype), target, precision)
    note = f"Steps before {MODEL_FILE} are replayed from the manifest, with {dtype.name} weights."
    return ViewedModel(
        _title(folder), decoder, target, precision, (*replayed, written), notes=(note,)
    )


def _read_model(path: Path) -> ir.Model:
    try:
        proto = onnx.load(path, load_external_data=False)
        # Inlined bodies carry no shapes. Our own ops' are all in the file.
        model = ir.from_proto(
            proto if proto.functions else onnx.shape_inference.infer_shapes(proto)
        )
    except (
        OSError,
        DecodeError,
        ir.serde.SerdeError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise LoweringError(f"{path} is damaged: {error}") from None
    if not model.graph.num_nodes():
        raise LoweringError(f"{path} is damaged: it holds no graph")
    return model


def _passes(
    decoder: Decoder, weights: Mapping[str, Weight], target: TargetName, precision: Precision
) -> Iterator[Step]:
    model = build_graph(decoder, weights)
    yield snapshot(model, "build", "The model's mathematics, with no cache and no fusion.")
    for stage in stages(model, TARGETS[target], precision):
        yield snapshot(model, *stage)


def _title(path: Path) -> str:
    whole = path.absolute()
    return f"{whole.parent.name}/{whole.name}" if whole.name == "config.json" else whole.name
