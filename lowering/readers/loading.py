"""From what the user names as a source to a validated Spec and its weights."""

import dataclasses
import os
import warnings
from pathlib import Path
from typing import Any

from lowering import readers
from lowering.choices import WindowPolicy, check_choice
from lowering.errors import LoweringError
from lowering.model.random_weights import random_weights
from lowering.model.spec import BaseSpec
from lowering.readers.family import families_with_chosen_loops, spec_class
from lowering.readers.native import NATIVE
from lowering.readers.source import Source
from lowering.readers.validation import validated_spec, validated_weights
from lowering.storage.manifest import MANIFEST_FILE, Manifest
from lowering.weights.lazy import Weight


def open_source(
    source: str | os.PathLike[str] | BaseSpec,
    window_policy: WindowPolicy = "exact",
    revision: str | None = None,
    loops: int | None = None,
) -> tuple[Source, BaseSpec]:
    """Read and validate the config. No weight is read or downloaded yet."""
    check_choice("window policy", window_policy, WindowPolicy)
    if not isinstance(source, BaseSpec):
        opened = readers.read(source, revision)
    elif revision is None:
        opened = Source(NATIVE.read_config("Spec", _settings(source)))
    else:
        raise LoweringError(f"revision ({revision!r}) is for a model on the hub, not for a Spec")
    opened = with_loops(opened, loops)
    spec = validated_spec(opened.config, window_policy)
    if parts := opened.config.left_out:
        left_out = f"its {' and '.join(parts)} part{'s are' if parts[1:] else ' is'} left out"
        warnings.warn(
            f"{opened.config.origin}: only the text model is read; {left_out}", stacklevel=3
        )
    return opened, spec


def with_loops(source: Source, loops: int | None) -> Source:
    """Give the source the number of loops that the user has chosen, if any."""
    if loops is None:
        return source
    config = source.config
    if config.values.get("architecture") not in (families := families_with_chosen_loops()):
        raise LoweringError(
            f"{config.origin}: loops ({loops!r}) can be chosen only for {' and '.join(families)}, "
            "as other models are trained for one number of loops"
        )
    values, names = {**config.values, "loop_count": loops}, {**config.names, "loop_count": "loops"}
    return dataclasses.replace(
        source, config=dataclasses.replace(config, values=values, names=names)
    )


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
