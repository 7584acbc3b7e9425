"""The commands' standard streams, which may be closed, full, or in a narrow encoding."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from lowering.errors import LoweringError, inert

_READER_LEFT = 141  # what a shell reports of a program that SIGPIPE ended


def tell(message: object) -> None:
    """Print a message for people, on standard error."""
    print(inert(str(message)), file=sys.stderr)


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Make every write safe, those of the libraries that print help and progress included."""
    logging.lastResort = _Teller(logging.WARNING)  # libraries' warnings may quote a file's names
    with (
        redirect_stdout(_Guarded(sys.stdout, essential=True)),
        redirect_stderr(_Guarded(sys.stderr, essential=False)),
    ):
        yield


class _Teller(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(f"warning: {record.getMessage()}")


class _Guarded:
    """A stream that is written through at once. Losing an essential one ends the command."""

    def __init__(self, stream: TextIO | None, essential: bool) -> None:
        self._stream, self._essential = stream or io.StringIO(), essential
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            # Python flushes what is left as it exits, which would fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            if self._essential and isinstance(error, BrokenPipeError):
                sys.exit(_READER_LEFT)
            if self._essential:
                raise LoweringError(f"standard output: {error.strerror}") from None
        return len(text)

    def flush(self) -> None:
        self.write("")
