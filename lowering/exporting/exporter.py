"""From a checkpoint or a Spec to an export's folder."""

import os
import warnings
from pathlib import Path

import onnx_ir as ir

from lowering.choices import Precision, TargetName, WindowPolicy, check_choice
from lowering.exporting.describing import describe
from lowering.exporting.genai import write_genai_files
from lowering.exporting.output_folder import check_destination, export_folder
from lowering.exporting.writer import Progress, weight_bytes, write_model
from lowering.model.builder import build_graph
from lowering.model.spec import BaseSpec
from lowering.ops.catalog import embed_bodies
from lowering.passes.rounding.narrow_activations import activation_type
from lowering.paths import user_path
from lowering.readers.loading import open_source, source_weights
from lowering.readers.native import spec_document
from lowering.storage.checksums import file_checksum, sample_checksum
from lowering.storage.manifest import FORMAT_VERSION, WEIGHTS_FILE, Manifest, write_manifest
from lowering.targets import TARGETS
from lowering.targets.pipeline import finish, lower
from lowering.text.sampling_defaults import (
    GENERATION_FILE,
    read_sampling_defaults,
    settings_not_applied,
)
from lowering.weights.fingerprint import fingerprint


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
    progress: Progress = lambda written, total: None,
) -> Path:
    """Write `source` as an ONNX model in the folder `out`, or raise a LoweringError.

    `random_weights` is a seed. It takes the place of the source's weights, and a Spec or a lone
    config needs one. `force` replaces an earlier export's files in `out`, and no others.
    `revision` is a branch, tag or commit of a source on the hub.
    """
    check_choice("target", target, TargetName)
    check_choice("precision", precision, Precision)
    folder = user_path(out)
    check_destination(folder, force)
    opened, spec = open_source(source, window_policy, revision)
    text = opened.text()
    weights = source_weights(opened, spec, random_weights)
    decoder = spec.decoder()
    model = build_graph(decoder, weights)
    lower(model, TARGETS[target], precision)
    interface = describe(model.graph, TARGETS[target], decoder)
    finish(model, TARGETS[target])

    with export_folder(folder, force, weight_bytes(model)) as staging:
        for name, content in text.files.items():
            (staging / name).write_bytes(content)
        sampling = read_sampling_defaults(staging)
        if interface.fixed_size_caches:
            write_genai_files(staging, spec, interface, text.end_tokens, sampling)
        weights_checksum = write_model(model, staging, progress)
        paths = sorted(staging.iterdir())
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            files={path.name: path.stat().st_size for path in paths},
            checksums={
                path.name: weights_checksum if path.name == WEIGHTS_FILE else file_checksum(path)
                for path in paths
            },
            weights_sample=sample_checksum(staging / WEIGHTS_FILE),
            interface=interface,
            spec=spec_document(spec),
            target=target,
            precision=precision,
            activations=activation_type(model.graph).numpy().name,
            window_policy=window_policy,
            source_fingerprint=fingerprint(weights),
            end_tokens=text.end_tokens,
        )
        opened.close()
        write_manifest(staging, manifest)
    if ignored := settings_not_applied(folder):
        warnings.warn(f"{GENERATION_FILE}: we do not apply {', '.join(ignored)}", stacklevel=2)
    return folder


def build(
    spec: BaseSpec, window_policy: WindowPolicy = "exact", *, random_weights: int = 0
) -> ir.Model:
    """The Spec's validated graph, before any pass. Its weights are drawn only when read."""
    opened, spec = open_source(spec, window_policy)
    model = build_graph(spec.decoder(), source_weights(opened, spec, random_weights))
    embed_bodies(model)
    return model
