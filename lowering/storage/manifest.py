"""The file that makes a folder an export: what model it holds, and how it was made."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from lowering.choices import Precision, TargetName, WindowPolicy
from lowering.errors import LoweringError, refuse
from lowering.model.spec import Spec
from lowering.passes.checks.settings import Settings
from lowering.passes.checks.validate_heads import validate_heads
from lowering.passes.checks.validate_sizes import validate_sizes
from lowering.passes.checks.validate_windows import validate_windows
from lowering.storage.interface import Interface
from lowering.storage.migration import from_format_1

FORMAT_VERSION = 2
MANIFEST_FILE = "lowering.json"
MODEL_FILE = "model.onnx"
WEIGHTS_FILE = "model.onnx.data"
GENAI_FILE = "genai_config.json"


class Contents(BaseModel, frozen=True):
    """The part of a manifest that every format version has."""

    format_version: int
    files: dict[str, int]
    """The export's other files, with their sizes in bytes."""
    checksums: dict[str, str] = {}
    """By file. Format 1 has none."""
    weights_sample: str | None = None
    """The checksum of a sample of the weights' file."""


class Manifest(Contents, frozen=True):
    interface: Interface
    spec: Spec
    """The model, for people and tools. Running it takes only the interface."""
    target: TargetName
    precision: Precision
    activations: str = "float32"
    """The type that it computes in."""
    window_policy: WindowPolicy
    source_fingerprint: str
    end_tokens: tuple[int, ...]


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=2), "utf-8")


def read_contents(folder: Path) -> Contents:
    with _reading(folder) as document:
        return Contents.model_validate(document)


def read_manifest(folder: Path) -> Manifest:
    """Read an export's manifest, in today's format. No other file is looked at."""
    with _reading(folder) as document:
        version = Contents.model_validate(document).format_version
        if version not in (1, FORMAT_VERSION):
            raise LoweringError(
                f"{folder / MANIFEST_FILE}: format_version is {version}, and this release reads 1 "
                f"to {FORMAT_VERSION}; upgrade lowering"
            )
        if version == 1:
            document = from_format_1(document, _sound(folder, _Described(**document).spec))
        manifest = Manifest.model_validate(document)
    _sound(folder, manifest.spec)
    return manifest


class _Described(BaseModel):
    spec: Spec


def _sound(folder: Path, spec: Spec) -> Spec:
    values = Settings(vars(spec), {})
    faults = [*validate_sizes(values), *validate_heads(values), *validate_windows(values, "exact")]
    refuse(f"{folder / MANIFEST_FILE} is damaged", faults)
    return spec


@contextmanager
def _reading(folder: Path) -> Iterator[Any]:
    path = folder / MANIFEST_FILE
    try:
        yield json.loads(path.read_bytes())
    except OSError as error:
        raise LoweringError(f"{folder} is not an export: {path}: {error.strerror}") from None
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise LoweringError(f"{path} is damaged: {place} {first['msg']}") from None
    except (ValueError, RecursionError) as error:
        raise LoweringError(f"{path} is damaged: {error}") from None
