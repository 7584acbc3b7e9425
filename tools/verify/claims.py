"""What the manifest says of the model, against the source. The source is the truth."""

from collections.abc import Iterator, Mapping

from lowering.model.spec import Spec
from lowering.storage.manifest import Manifest
from lowering.tools.verify.report import Fault
from lowering.weights.fingerprint import fingerprint
from lowering.weights.lazy import Weight


def manifest_notes(manifest: Manifest, spec: Spec, weights: Mapping[str, Weight]) -> Iterator[str]:
    """Hints at a cause. They fail nothing, as two files can spell one model differently."""
    for field, true in vars(spec).items():
        if (claimed := getattr(manifest.spec, field)) != true:
            yield f"{field} is {claimed} in the export's manifest, and {true} in the source"
    if manifest.source_fingerprint != fingerprint(weights):
        yield "the manifest's fingerprint is not that of this source's weights"


def manifest_faults(manifest: Manifest, spec: Spec) -> Iterator[Fault]:
    """The runtime sizes its rings by the manifest, and no prompt need be long enough to show it."""
    windows = spec.windows()
    true_rings = manifest.interface.rings.items() <= dict(enumerate(windows)).items()
    if manifest.spec.windows() != windows or not true_rings:
        yield Fault(message="the manifest: its windows are not the source's")
