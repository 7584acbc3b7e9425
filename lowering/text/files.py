"""Reading a checkpoint's or an export's files, so that every failure names its file."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import BufferedReader
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from lowering.errors import LoweringError, refuse, type_faults

Document = dict[str, Any]

_Shape = TypeVar("_Shape")
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class TextFiles:
    """The tokenizer and chat template, as the files that an export holds."""

    files: Mapping[str, bytes] = field(default_factory=dict)
    end_tokens: tuple[int, ...] = ()
    ends_by_spelling: bool = False
    """Whether some end tokens may be known by their spelling alone, as a GGUF's are."""


@contextmanager
def reading(origin: object) -> Iterator[None]:
    """Turn whatever the system or a library raises about a file into a refusal."""
    try:
        yield
    except LoweringError:
        raise
    except ValidationError as error:
        refuse(origin, type_faults(error, ": ".join, with_values=False))
    except Exception as error:  # tokenizers raises plain Exception
        cause = getattr(error, "strerror", None) or error
        raise LoweringError(f"{origin}: cannot be read ({cause})") from error


def refuse_pointer(file: BufferedReader, origin: object) -> None:
    """A clone that was made without Git LFS holds small pointers in place of large files."""
    if file.peek().startswith(_LFS_POINTER):
        raise LoweringError(
            f"{origin}: is a Git LFS pointer, not the file itself; run `git lfs pull`"
        )


def read_bytes(path: Path, origin: object, limit: int = -1) -> bytes:
    with reading(origin), path.open("rb") as file:
        refuse_pointer(file, origin)
        return file.read(limit)


def read_text(path: Path) -> str:
    """Without a byte order mark or CRLF."""
    with reading(path):
        return read_bytes(path, path).decode("utf-8-sig").replace("\r\n", "\n")


def read_document(path: Path, origin: object) -> Document:
    try:
        document = json.loads(read_bytes(path, origin))
    except (ValueError, RecursionError) as error:
        raise LoweringError(f"{origin}: is not valid JSON ({error})") from error
    if not isinstance(document, dict):
        raise LoweringError(f"{origin}: is not a JSON object")
    return document


def read_json(path: Path, shape: type[_Shape]) -> _Shape:
    """A file that is absent reads as an empty object."""
    with reading(path):
        return TypeAdapter(shape).validate_python(
            read_document(path, path) if path.exists() else {}
        )
