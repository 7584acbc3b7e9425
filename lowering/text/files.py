"""Reading a tokenizer's files, so that every failure names its file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from lowering.passes.errors import LoweringError, refuse

_Shape = TypeVar("_Shape")


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turn whatever a library raises about `path` into a refusal."""
    try:
        yield
    except ValidationError as error:
        faults = error.errors()
        refuse(path, (": ".join([*map(str, fault["loc"]), fault["msg"]]) for fault in faults))
    except Exception as error:  # tokenizers raises plain Exception
        raise LoweringError(f"{path}: cannot be read: {error}") from error


def read_text(path: Path) -> str:
    with blaming(path):
        return path.read_text(encoding="utf-8-sig")


def read_json(path: Path, shape: type[_Shape]) -> _Shape:
    """A file that is absent reads as an empty object."""
    text = read_text(path) if path.exists() else "{}"
    with blaming(path):
        return TypeAdapter(shape).validate_json(text)
