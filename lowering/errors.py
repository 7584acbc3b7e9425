"""The error behind every refusal."""

import re
from collections.abc import Iterable

_MOST_FAULTS_SHOWN = 40
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class LoweringError(Exception):
    """Input that we refuse. The message names the cause, one fault a line."""

    def __init__(self, message: str) -> None:
        super().__init__(inert(message))  # it may quote a name from a stranger's file


def inert(text: str) -> str:
    """Spell out the control characters that a terminal would obey, apart from tabs and newlines."""
    return _CONTROL_CHARACTER.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def refuse(origin: object, faults: Iterable[str]) -> None:
    """Raise all the faults found in `origin` at once, if there are any."""
    lines = [f"{origin}: {fault}" for fault in faults]
    if len(lines) > _MOST_FAULTS_SHOWN:
        lines[_MOST_FAULTS_SHOWN:] = [
            f"{origin}: and {len(lines) - _MOST_FAULTS_SHOWN} more faults"
        ]
    if lines:
        raise LoweringError("\n".join(lines))
