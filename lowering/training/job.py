"""Tasks that each run exactly once, however often the wait for them is interrupted."""

from _thread import start_new_thread
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Generic, TypeVar

_Result = TypeVar("_Result")


class Job(Generic[_Result]):
    """Runs tasks on other threads, where an interrupt cannot cut one short.

    Only the main thread gets interrupts. A job uses primitives that are single calls, since an
    interrupt inside `threading.Thread` or an executor can leave one of their locks held.
    """

    def __init__(self, tasks: list[Callable[[], _Result]], threads: int) -> None:
        self._waiting, self._count, self._threads = deque(tasks), len(tasks), threads
        self._results: list[_Result] = []
        self._errors: list[BaseException] = []
        self._wake_ups: SimpleQueue[None] = SimpleQueue()

    def finish(self) -> list[_Result]:
        """Run the tasks that are left, and return every result, in no set order."""
        for _ in range(min(self._threads, len(self._waiting))):
            start_new_thread(self._work, ())
        while len(self._results) + len(self._errors) < self._count:
            self._wake_ups.get()
        if self._errors:
            raise self._errors[0]
        return self._results

    def _work(self) -> None:
        while True:
            try:
                task = self._waiting.popleft()
            except IndexError:
                break
            try:
                self._results.append(task())
            except BaseException as error:
                self._errors.append(error)
        self._wake_ups.put(None)
