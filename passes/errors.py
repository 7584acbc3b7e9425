"""The error behind every refusal. It lives here because passes may not import the layers above."""

from collections.abc import Iterable

_MOST_FAULTS_SHOWN = 40


class LoweringError(Exception):
    """Input that we refuse. The message names the cause, one fault a line."""


def refuse(origin: object, faults: Iterable[str]) -> None:
    """Raise all the faults found in `origin` at once, if there are any."""
    lines = [f"{origin}: {fault}" for fault in faults]
    if len(lines) > _MOST_FAULTS_SHOWN:
        lines[_MOST_FAULTS_SHOWN:] = [
            f"{origin}: and {len(lines) - _MOST_FAULTS_SHOWN} more faults"
        ]
    if lines:
        raise LoweringError("\n".join(lines))
