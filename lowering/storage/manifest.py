"""The file that makes a folder an export: what model it holds, and how it was made."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from lowering.choices import Precision, WindowPolicy
from lowering.errors import LoweringError, refuse
from lowering.model.spec import Spec
from lowering.passes.checks.settings import Settings
from lowering.passes.checks.validate_heads import validate_heads
from lowering.passes.checks.validate_sizes import validate_sizes
from lowering.passes.checks.validate_windows import validate_windows
from lowering.targets.records import TargetName

FORMAT_VERSION = 1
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
    """By file. Release 0.1.0 recorded none."""
    weights_sample: str | None = None
    """The checksum of a sample of the weights' file."""


class Manifest(Contents, frozen=True):
    spec: Spec
    target: TargetName
    precision: Precision
    activations: str = "float32"
    """The type that it computes in."""
    window_policy: WindowPolicy
    source_fingerprint: str
    end_tokens: tuple[int, ...]


_Part = TypeVar("_Part", bound=Contents)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=2), "utf-8")


def read_contents(folder: Path) -> Contents:
    return _read(folder, Contents)


def read_manifest(folder: Path) -> Manifest:
    """Read the manifest of an export that this release can run. No other file is looked at."""
    if (version := read_contents(folder).format_version) != FORMAT_VERSION:
        raise LoweringError(
            f"{folder / MANIFEST_FILE}: format_version is {version}, and this release reads "
            f"{FORMAT_VERSION}; upgrade lowering"
        )
    manifest = _read(folder, Manifest)
    spec = Settings(vars(manifest.spec), {})
    faults = [*validate_sizes(spec), *validate_heads(spec), *validate_windows(spec, "exact")]
    refuse(f"{folder / MANIFEST_FILE} is damaged", faults)
    return manifest


def _read(folder: Path, kind: type[_Part]) -> _Part:
    path = folder / MANIFEST_FILE
    try:
        return kind.model_validate_json(path.read_text("utf-8-sig"))
    except OSError as error:
        raise LoweringError(f"{folder} is not an export: {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise LoweringError(f"{path} is damaged: {error}") from None
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise LoweringError(f"{path} is damaged: {place} {first['msg']}") from None
