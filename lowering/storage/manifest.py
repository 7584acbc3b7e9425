"""The file that makes a folder an export: what model it holds, and how it was made."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from lowering.choices import Precision, TargetName, WindowPolicy
from lowering.errors import LoweringError, type_faults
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
    spec: dict[str, Any]
    """The model, as its spec.json would have it. Running it takes only the interface."""
    target: TargetName
    precision: Precision
    calibrated: bool = False
    """Whether each weight was rounded with the errors of earlier columns added to it."""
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
            document = from_format_1(f"{folder / MANIFEST_FILE} is damaged", document)
        return Manifest.model_validate(document)


@contextmanager
def _reading(folder: Path) -> Iterator[Any]:
    path = folder / MANIFEST_FILE
    try:
        yield json.loads(path.read_bytes())
    except OSError as error:
        raise LoweringError(f"{folder} is not an export: {path}: {error.strerror}") from None
    except ValidationError as error:
        first = next(type_faults(error, ".".join))
        raise LoweringError(f"{path} is damaged: {first.place} {first.problem}") from None
    except (ValueError, RecursionError) as error:
        raise LoweringError(f"{path} is damaged: {error}") from None
