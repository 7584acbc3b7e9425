"""Raise an error at each line of our code in turn, as Ctrl-C or a failed allocation can."""

import itertools
import sys
from pathlib import Path

import lowering

_OURS = str(Path(lowering.__file__).parent)


def at_every_line(prepare, act, error=KeyboardInterrupt, files=_OURS):
    """Yield what `prepare` gave, after `act` was stopped on it at its first line, second, ...

    A line that is reached again and again, as in a loop, is stopped at its first few visits.
    """
    visits = []
    _traced(act, prepare(), files, lambda place: visits.append(place))
    stops = [i for i, place in enumerate(visits) if visits[:i].count(place) < 3]
    assert stops
    for stop in stops:
        subject, count = prepare(), itertools.count()

        def visit(place, count=count, stop=stop):
            if next(count) == stop:
                raise error

        try:
            _traced(act, subject, files, visit)
        except error:
            yield subject


def _traced(act, subject, files, visit):
    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(files):
            return None
        if event == "line":
            visit((frame.f_code, frame.f_lineno))
        return trace

    sys.settrace(trace)
    try:
        act(subject)
    finally:
        sys.settrace(None)
