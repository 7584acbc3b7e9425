"""The error behind every refusal, and the faults that it lists."""

import re
import reprlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pydantic import ValidationError

_MOST_FAULTS_SHOWN = 40
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Fault(NamedTuple):
    """One thing that is wrong with a file."""

    problem: str
    place: str = ""
    """Where in the file it is, unless `problem` says so."""
    value: str = ""
    """What stands there, in brief."""
    fields: tuple[str, ...] = ()
    """The spec's fields that it is about, whatever the file calls them."""

    def __str__(self) -> str:
        if self.value:
            return f"{self.place} ({self.value}): {self.problem}"
        return f"{self.place}: {self.problem}" if self.place else self.problem


class LoweringError(Exception):
    """Input that we refuse. The message names the cause, one fault a line."""

    def __init__(self, message: str, faults: tuple[Fault, ...] = ()) -> None:
        super().__init__(inert(message))  # it may quote a name from a stranger's file
        self.faults = faults


def inert(text: str) -> str:
    """Spell out the control characters that a terminal would obey, apart from tabs and newlines."""
    return _CONTROL_CHARACTER.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def refuse(origin: object, faults: Iterable[Fault | str]) -> None:
    """Raise all the faults found in `origin` at once, if there are any."""
    records = tuple(Fault(fault) if isinstance(fault, str) else fault for fault in faults)
    lines = [f"{origin}: {fault}" for fault in records[:_MOST_FAULTS_SHOWN]]
    if len(records) > _MOST_FAULTS_SHOWN:
        lines.append(f"{origin}: and {len(records) - _MOST_FAULTS_SHOWN} more faults")
    if lines:
        raise LoweringError("\n".join(lines), records)


def type_faults(
    error: "ValidationError", place: Callable[[list[str]], str], with_values: bool = True
) -> Iterator[Fault]:
    """Turn pydantic's findings into faults. `place` words the path that leads to each."""
    for detail in error.errors():
        value = reprlib.repr(detail["input"]) if with_values else ""
        yield Fault(detail["msg"], place(list(map(str, detail["loc"]))), value)
