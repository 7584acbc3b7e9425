"""What the manifest says of the model, against the source. The source is the truth."""

from collections.abc import Iterator, Mapping

from lowering.model.decoder import Decoder
from lowering.model.spec import BaseSpec
from lowering.storage.manifest import Manifest
from lowering.tools.verify.report import Fault
from lowering.weights.fingerprint import fingerprint
from lowering.weights.lazy import Weight


def manifest_notes(
    manifest: Manifest, claimed: BaseSpec, spec: BaseSpec, weights: Mapping[str, Weight]
) -> Iterator[str]:
    """Give hints at a cause. They fail nothing, as two files can spell one model differently."""
    for field, true in vars(spec).items():
        if (value := vars(claimed).get(field)) != true:
            yield f"{field} is {value} in the export's manifest, and {true} in the source"
    if manifest.source_fingerprint != fingerprint(weights):
        yield "the manifest's fingerprint is not that of this source's weights"


def manifest_faults(manifest: Manifest, claimed: BaseSpec, decoder: Decoder) -> Iterator[Fault]:
    """The runtime sizes its rings by the manifest, and no prompt need be long enough to show it."""
    rings = {number: cache.window for number, cache in enumerate(decoder.caches())}
    true_rings = manifest.interface.rings.items() <= rings.items()
    if claimed.decoder().windows() != decoder.windows() or not true_rings:
        yield Fault(message="the manifest: its windows are not the source's")
    if manifest.interface.rope_switch != decoder.rope_switch:
        yield Fault(message="the manifest: its rope switches at another length than the source's")
