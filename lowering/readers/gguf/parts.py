"""A model that llama.cpp split into several files, as one."""

import re
import reprlib

from lowering.errors import LoweringError, refuse
from lowering.readers.folder import Folder
from lowering.readers.gguf.header import Header, StoredTensor, read_header

_PART = re.compile(r"(?P<model>.+)-\d{5}-of-(?P<count>\d{5})\.gguf")


def first_part(file: str) -> str:
    return _part(name, 1) if (name := _PART.fullmatch(file)) else file


def read_parts(folder: Folder, file: str) -> Header:
    """Read the header of a GGUF model, which may be split among several files.

    `file` is a whole model, or any of its parts. The first part holds the metadata.
    """
    [named] = _read_headers(folder, [file])
    count = named.metadata.get("split.count", 1)
    if count in (0, 1):  # merging leaves a 0
        return named
    name = _PART.fullmatch(file)
    if not name or int(name["count"]) != count:
        raise LoweringError(
            f"{named.origin}: split.count ({reprlib.repr(count)}) makes it one of several parts, "
            "but its name does not end as theirs do, like -00001-of-00003.gguf"
        )
    parts = _read_headers(folder, [_part(name, index + 1) for index in range(int(count))])
    return Header(parts[0].origin, parts[0].metadata, _joined_tensors(parts))


def _part(name: re.Match[str], number: int) -> str:
    return f"{name['model']}-{number:05}-of-{name['count']}.gguf"


def _read_headers(folder: Folder, files: list[str]) -> list[Header]:
    refuse(folder.name, (f"{file} is missing" for file in files if not folder.may_offer(file)))
    return [read_header(folder, file) for file in files]


def _joined_tensors(parts: list[Header]) -> dict[str, StoredTensor]:
    """A lost tensor could pass for a choice: a model with no output.weight is a tied one."""
    total = sum(len(part.tensors) for part in parts)
    tensors: dict[str, StoredTensor] = {}
    for index, part in enumerate(parts):
        expected = {"split.no": index, "split.count": len(parts), "split.tensors.count": total}
        faults = [
            f"{key} is {reprlib.repr(part.metadata.get(key))}, but the parts make it {value}"
            for key, value in expected.items()
            if part.metadata.get(key) != value
        ]
        faults += (f"tensor {name} is in two parts" for name in part.tensors if name in tensors)
        refuse(part.origin, faults)
        tensors |= part.tensors
    return tensors
