"""A model and the choices of how to export it: lowering its graph, and writing its folder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from lowering.choices import Precision, TargetName, WindowPolicy
from lowering.exporting.describing import describe
from lowering.exporting.genai import write_genai_files
from lowering.exporting.output_folder import export_folder
from lowering.exporting.writer import Progress, weight_bytes, write_model
from lowering.model.builder import build_graph
from lowering.model.spec import BaseSpec
from lowering.passes.rounding.narrow_activations import activation_type
from lowering.quantizer.calibration import Calibration
from lowering.quantizer.rounding import rounded_matrices
from lowering.readers.native import spec_document
from lowering.storage.checksums import file_checksum, sample_checksum
from lowering.storage.manifest import FORMAT_VERSION, WEIGHTS_FILE, Manifest, write_manifest
from lowering.targets import TARGETS
from lowering.targets.pipeline import finish, lower
from lowering.text.files import TextFiles
from lowering.text.sampling_defaults import read_sampling_defaults
from lowering.weights.fingerprint import fingerprint
from lowering.weights.lazy import Weight


@dataclass(frozen=True)
class Job:
    spec: BaseSpec
    weights: Mapping[str, Weight]
    text: TextFiles
    target: TargetName
    precision: Precision
    window_policy: WindowPolicy
    calibration: Calibration | None = None

    def lowered(self) -> ir.Model:
        """Run the target's passes. Only a calibration reads the weights."""
        model = build_graph(self.spec.decoder(), self.weights)
        lower(model, TARGETS[self.target], self.precision, self.calibration or rounded_matrices)
        return model

    def write_text_files(self, folder: Path) -> None:
        for name, content in self.text.files.items():
            (folder / name).write_bytes(content)

    def write(
        self, out: Path, force: bool, progress: Progress, last_check: Callable[[], None]
    ) -> None:
        """Write the export. `last_check` may still refuse it once all has been read."""
        model, target = self.lowered(), TARGETS[self.target]
        interface = describe(model.graph, target, self.spec.decoder())
        finish(model, target)
        with export_folder(out, force, weight_bytes(model)) as staging:
            self.write_text_files(staging)
            sampling = read_sampling_defaults(staging)
            if interface.fixed_size_caches:
                write_genai_files(staging, self.spec, interface, self.text.end_tokens, sampling)
            weights_checksum = write_model(model, staging, progress)
            paths = sorted(staging.iterdir())
            manifest = Manifest(
                format_version=FORMAT_VERSION,
                files={path.name: path.stat().st_size for path in paths},
                checksums={
                    p.name: weights_checksum if p.name == WEIGHTS_FILE else file_checksum(p)
                    for p in paths
                },
                weights_sample=sample_checksum(staging / WEIGHTS_FILE),
                interface=interface,
                spec=spec_document(self.spec),
                target=self.target,
                precision=self.precision,
                calibrated=self.calibration is not None,
                activations=activation_type(model.graph).numpy().name,
                window_policy=self.window_policy,
                source_fingerprint=fingerprint(self.weights),
                end_tokens=self.text.end_tokens,
            )
            last_check()
            write_manifest(staging, manifest)
