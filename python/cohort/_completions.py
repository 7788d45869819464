"""Runs Python functions when async calls end, in the order of their ends.

They cannot run on the library's own threads, which must not wait for the GIL, nor for the further
calls that such a function may make. One runs at a time, so that those calls are in the same order
on all ranks. But if it sleeps outside cohort, it may be waiting for a future that a later one
completes, so the later ones go ahead on another thread.
"""

import itertools
import os
import queue
import sys
import threading
import time
from collections.abc import Callable

from cohort import _core, _errors

_Callback = Callable[[], object]

_STOP = 1 << 62  # Each call that ends adds 1 to the eventfd, and `stop` adds this.
_ASLEEP_AFTER = 0.005
_OWN_FOLDER = os.path.dirname(__file__) + os.sep
_LAST_CALLBACKS_MAY_TAKE = 10.0
_JOB_FAILURES = (_errors.MismatchError, _errors.PeerError, _errors.TimeoutError, _errors.LeftJob)


class _Runner(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="cohort-callback", daemon=True)
        self.idle = threading.Event()
        self._next: queue.SimpleQueue[_Callback | None] = queue.SimpleQueue()
        self.start()

    def give(self, callback: _Callback | None) -> None:
        """None ends the thread."""
        self.idle.clear()
        self._next.put(callback)

    def run(self) -> None:
        while (callback := self._next.get()) is not None:
            try:
                callback()
            except BaseException as error:
                sys.excepthook(type(error), error, error.__traceback__)
                # The job has failed already then, and an elastic one may yet survive that.
                if not isinstance(error, _JOB_FAILURES):
                    _core.abort_job(f"a callback raised {error!r}".encode(errors="replace"))
            del callback
            self.idle.set()

    def await_end_or_sleep(self) -> None:
        assert self.ident is not None
        clock = time.pthread_getcpuclockid(self.ident)
        while True:
            computed = time.clock_gettime_ns(clock)
            if self.idle.wait(_ASLEEP_AFTER):
                return
            frame = sys._current_frames().get(self.ident)
            is_in_cohort = frame and frame.f_code.co_filename.startswith(_OWN_FOLDER)
            if time.clock_gettime_ns(clock) == computed and not is_in_cohort:
                return


class _Dispatcher(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="cohort-callbacks", daemon=True)
        self.callbacks: dict[int, _Callback] = {}
        self.runners: list[_Runner] = []
        self._latest: _Runner | None = None
        self._event = os.eventfd(0, os.EFD_CLOEXEC)
        _core.announce_ends_to(self._event)
        self.start()

    def run(self) -> None:
        while os.eventfd_read(self._event) < _STOP:
            self._dispatch()
        self._dispatch()
        os.close(self._event)

    def _dispatch(self) -> None:
        for key in _core.take_completed():
            if key not in self.callbacks:  # It is from an earlier scope.
                continue
            if self._latest is not None:
                self._latest.await_end_or_sleep()
            self._latest = next((each for each in self.runners if each.idle.is_set()), None)
            if self._latest is None:
                self._latest = _Runner()
                self.runners.append(self._latest)
            self._latest.give(self.callbacks.pop(key))

    def stop(self) -> None:
        _core.announce_ends_to(-1)
        os.eventfd_write(self._event, _STOP)
        if is_callback_thread():
            return
        self.join(_LAST_CALLBACKS_MAY_TAKE)
        for runner in self.runners:
            runner.give(None)
            runner.join(_LAST_CALLBACKS_MAY_TAKE)


_keys = itertools.count()
_lock = threading.Lock()
_dispatcher: _Dispatcher | None = None


def when_done(pending: _core.Pending | None, callback: _Callback) -> None:
    """The callback may wait for the call without blocking. If it raises, the job fails.

    None stands for a call that has ended.
    """
    global _dispatcher
    with _lock:
        _dispatcher = _dispatcher or _Dispatcher()
        key = next(_keys)
        _dispatcher.callbacks[key] = callback
    _core.announce(key) if pending is None else pending.announce_end(key)


def is_callback_thread() -> bool:
    return isinstance(threading.current_thread(), _Runner)


def is_idle(thread: threading.Thread) -> bool:
    """Whether this is one of the threads here, and it runs no callback."""
    return isinstance(thread, _Dispatcher) or (isinstance(thread, _Runner) and thread.idle.is_set())


def are_pending() -> bool:
    dispatcher = _dispatcher
    if dispatcher is None:
        return False
    return bool(dispatcher.callbacks) or not all(map(is_idle, dispatcher.runners))


def stop() -> None:
    """Lets the callbacks of the calls that have ended run, and ends the threads."""
    global _dispatcher
    if _dispatcher is not None:
        _dispatcher.stop()
    _dispatcher = None


def _forget_in_child() -> None:
    global _dispatcher, _lock
    _dispatcher, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_in_child)
