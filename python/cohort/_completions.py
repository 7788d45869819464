"""Runs Python functions when async calls end, on one thread and in the order of their ends.

They cannot run on the library's own threads, which must not wait for the GIL, nor for the further
calls that such a function may make.
"""

import itertools
import os
import sys
import threading
from collections.abc import Callable

from cohort import _core

_STOP = 1 << 62  # Each call that ends adds 1 to the eventfd, and `stop` adds this.


class _Runner(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="cohort-callbacks", daemon=True)
        self.callbacks: dict[int, Callable[[], object]] = {}
        self.is_busy = False
        self._event = os.eventfd(0, os.EFD_CLOEXEC)
        _core.announce_ends_to(self._event)

    def run(self) -> None:
        while os.eventfd_read(self._event) < _STOP:
            self._run_callbacks()
        self._run_callbacks()
        os.close(self._event)

    def _run_callbacks(self) -> None:
        self.is_busy = True
        for key in _core.take_completed():
            try:
                self.callbacks.pop(key, lambda: None)()
            except Exception as error:
                sys.excepthook(type(error), error, error.__traceback__)
                _core.abort_job(f"a callback raised {error!r}".encode(errors="replace"))
        self.is_busy = False

    def stop(self) -> None:
        _core.announce_ends_to(-1)
        os.eventfd_write(self._event, _STOP)


_keys = itertools.count()
_lock = threading.Lock()
_runner: _Runner | None = None


def _register(callback: Callable[[], object]) -> int:
    global _runner
    with _lock:
        if _runner is None:
            _runner = _Runner()
            _runner.start()
        key = next(_keys)
        _runner.callbacks[key] = callback
    return key


def when_done(pending: _core.Pending | None, callback: Callable[[], object]) -> None:
    """The callback may wait for the call without blocking. If it raises, the job fails.

    None stands for a call that has ended.
    """
    key = _register(callback)
    _core.announce(key) if pending is None else pending.announce_end(key)


def is_callback_thread() -> bool:
    return _runner is not None and threading.get_ident() == _runner.ident


def is_idle(thread: threading.Thread) -> bool:
    """Whether this is the thread for callbacks, and it runs none."""
    return isinstance(thread, _Runner) and not thread.is_busy


def are_pending() -> bool:
    runner = _runner
    return runner is not None and (bool(runner.callbacks) or runner.is_busy)


def stop() -> None:
    """Lets the callbacks of the calls that have ended run, and ends the thread."""
    global _runner
    runner = _runner
    if runner is None:
        return
    runner.stop()
    if runner is not threading.current_thread():
        runner.join()
    _runner = None


def _forget_in_child() -> None:
    global _runner, _lock
    _runner, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_in_child)
