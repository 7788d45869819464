"""The handle of an async call."""

import time
from collections.abc import Callable
from typing import Generic, TypeVar

from cohort import _completions, _core

Result = TypeVar("Result", covariant=True)


class Work(Generic[Result]):
    """A call in progress. Leave its arrays alone until it is done.

    Any thread may use it. If it is dropped, the call goes on, and a later call raises its failure.
    """

    def __init__(
        self, pending: _core.Pending | None, result: Callable[[_core.Pending], Result]
    ) -> None:
        assert pending is not None
        self._pending = pending
        self._result = result

    def wait(self) -> Result:
        """Returns what the blocking form of the call returns, or raises what it raises."""
        self._pending.wait()
        return self._result(self._pending)

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._pending.done()

    def order_stream(self, stream: int) -> None:
        """Makes later work on a device's stream, given as its handle, run after this call."""
        self._pending.order_stream(stream)

    def add_done_callback(self, callback: "Callable[[Work[Result]], object]") -> None:
        """Has another thread call `callback(self)` at the end. If that raises, the job fails."""

        def once_done() -> None:
            # A wait would count as having told the program of a failure.
            while not self._pending.done():
                time.sleep(0.0001)
            callback(self)

        _completions.when_done(self._pending, once_done)
