"""Keep objects that own onnxruntime's threads usable in a forked process.

A fork copies such an object without its threads. The copy may wait forever for a lock that one of
them held, and freeing it, even at exit, waits for them to end.
"""

import ctypes
import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

from lowering.errors import LoweringError

_Owner = TypeVar("_Owner")


def fork_safe(make: Callable[[], _Owner], threads: int) -> _Owner:
    """Return what `make` gives. A forked process makes its own when it first needs one."""
    return make() if threads == 1 else cast(_Owner, _PerProcess(make))


class _PerProcess:
    def __init__(self, make: Callable[[], Any]) -> None:
        self._make, self._made = make, make()
        self._copy: Any = None
        _ALIVE.add(self)

    def __getattr__(self, name: str) -> Any:
        if self._made is None:
            try:
                self._made = self._make()
            except LoweringError:  # its files are gone, so the copy has to do, on one thread
                self._made = self._copy
        return getattr(self._made, name)


def _abandon_copies() -> None:
    for holder in _ALIVE:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder._made))  # so it is never freed
        holder._copy, holder._made = holder._made or holder._copy, None


_ALIVE: weakref.WeakSet[_PerProcess] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_copies)
