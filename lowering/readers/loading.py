"""From what the user names as a source to a validated Spec and its weights."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from lowering import readers
from lowering.choices import WindowPolicy, check_choice
from lowering.errors import LoweringError
from lowering.model.random_weights import random_weights
from lowering.model.spec import BaseSpec
from lowering.readers.family import spec_class
from lowering.readers.native import NATIVE
from lowering.readers.source import Source
from lowering.readers.validation import validated_spec, validated_weights
from lowering.storage.manifest import MANIFEST_FILE, Manifest
from lowering.weights.lazy import Weight


def open_source(
    source: str | os.PathLike[str] | BaseSpec,
    window_policy: WindowPolicy = "exact",
    revision: str | None = None,
) -> tuple[Source, BaseSpec]:
    """Read and validate the config. No weight is read or downloaded yet."""
    check_choice("window policy", window_policy, WindowPolicy)
    if not isinstance(source, BaseSpec):
        opened = readers.read(source, revision)
    elif revision is None:
        opened = Source(NATIVE.read_config("Spec", _settings(source)))
    else:
        raise LoweringError(f"revision ({revision!r}) is for a model on the hub, not for a Spec")
    return opened, validated_spec(opened.config, window_policy)


def stored_spec(folder: Path, manifest: Manifest) -> BaseSpec:
    """Validate the spec that an export's manifest holds."""
    return validated_spec(NATIVE.read_config(f"{folder / MANIFEST_FILE} is damaged", manifest.spec))


def source_weights(source: Source, spec: BaseSpec, seed: int | None = None) -> dict[str, Weight]:
    """The source's validated weights, or random ones if there is a seed."""
    if seed is not None:
        return random_weights(spec.decoder(), seed, source.config.weight_type)
    if source.tensors is None:
        raise LoweringError(
            f"{source.config.origin} has no weights; name a checkpoint's folder, or give a seed "
            "for random ones (--random-weights SEED, or random_weights=SEED in Python)"
        )
    return validated_weights(spec, source.tensors(spec))


def _settings(spec: BaseSpec) -> dict[str, Any]:
    """Return a spec's fields, less those that its family lacks and that keep their defaults."""
    values = vars(spec)
    known = {field.name for field in dataclasses.fields(spec_class(values))}
    return {
        field.name: values[field.name]
        for field in dataclasses.fields(spec)
        if field.name in known or values[field.name] != field.default
    }
