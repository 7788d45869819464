"""A thread that acts for the interpreter while other threads wait in the C++ library.

It turns Ctrl-C into the end of a wait, tells the deadlock detector which threads might still make a
call, and prints Python's stacks before the library ends a stuck process.
"""

import atexit
import contextlib
import faulthandler
import os
import select
import signal
import sys
import threading
import time

from cohort import _completions, _core, _errors

_PERIOD = 0.25
# A call that ends this soon after Ctrl-C leaves the job intact, so that the program can save.
_GRACE = 0.5
# The library ends a process whose backend does not return after 4 s. Other waits may be as deaf.
_PATIENCE = 6.0

# These libraries have threads that wake regularly, and never communicate.
_HARMLESS_THREADS = ("tqdm.", "torch.utils.data.", "multiprocessing.queues")


class _Watcher(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="cohort-watcher", daemon=True)
        self._news, self._news_in = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._interrupted_at: float | None = None
        _core.report_to_watcher(self._news_in, threading.main_thread().ident or 0)

    def run(self) -> None:
        pipe = select.poll()
        pipe.register(self._news, select.POLLIN)
        while True:
            news = os.read(self._news, 256) if pipe.poll(1000 * _PERIOD) else b""
            if b"x" in news:
                _print_stacks()
                _core.note_stacks_printed()
            if b"q" in news:
                return
            self._answer_interrupts()
            if _core.has_call_in_progress():
                _list_passive_threads()

    def stop(self) -> None:
        _core.report_to_watcher(-1, 0)
        os.write(self._news_in, b"q")
        self.join()
        self.close_pipe()

    def close_pipe(self) -> None:
        os.close(self._news)
        os.close(self._news_in)

    def _answer_interrupts(self) -> None:
        # The program's own handler may only want to stop at the next step, so that takes two.
        has_own_handler = signal.getsignal(signal.SIGINT) is not signal.default_int_handler
        is_asked = _core.unanswered_interrupts() >= (2 if has_own_handler else 1)
        is_waiting = _core.is_main_thread_waiting()
        if not is_asked or not (is_waiting or _completions.are_pending()):
            self._interrupted_at = None
            return
        self._interrupted_at = self._interrupted_at or time.monotonic()
        waited = time.monotonic() - self._interrupted_at
        if waited > _PATIENCE and is_waiting:
            os.write(2, b"cohort: Ctrl-C cannot end this wait, so the process is ended\n")
            _print_stacks()
            os._exit(128 + signal.SIGINT)
        if waited >= _GRACE:
            _core.abort_job(b"it was interrupted by Ctrl-C")


def _print_stacks() -> None:
    faulthandler.dump_traceback(2, all_threads=True)
    flush_output()


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _may_make_call(thread: threading.Thread) -> bool:
    if isinstance(thread, _Watcher) or _completions.is_idle(thread):
        return False
    origin = getattr(getattr(thread, "_target", None) or type(thread), "__module__", None)
    return not str(origin).startswith(_HARMLESS_THREADS)


def _list_passive_threads() -> None:
    """Only a thread that runs Python can make a call, and not, say, that of PyTorch's store."""
    with contextlib.suppress(OSError):
        everyone = {int(name) for name in os.listdir("/proc/self/task")}
        threads = threading.enumerate()
        # A thread that is just starting has no id yet.
        if all(thread.native_id is not None for thread in threads):
            active = {thread.native_id for thread in threads if _may_make_call(thread)}
            _core.set_passive_threads(list(everyone - active))


_watcher: _Watcher | None = None


def start() -> None:
    """For a process that is, or is about to be, a rank."""
    global _watcher
    if _watcher is None:
        _watcher = _Watcher()
        _watcher.start()


def stop() -> None:
    """Ends this package's threads, once the scope has ended or the process is about to."""
    global _watcher
    _completions.stop()
    watcher, _watcher = _watcher, None
    if watcher is not None:
        watcher.stop()


def _forget_in_child() -> None:
    global _watcher
    watcher, _watcher = _watcher, None
    if watcher is not None:
        watcher.close_pipe()


def _at_exit() -> None:
    # The library closes an open scope later, when it knows the exit status but not the exception.
    uncaught = getattr(sys, "last_value", None)
    is_shown_and_survived = hasattr(sys, "ps1") or "_pytest" in sys.modules
    if uncaught is not None and not is_shown_and_survived:
        abort_for(uncaught)
    flush_output()
    stop()


def abort_for(error: BaseException) -> None:
    """Fails the job for an exception that ends this rank's part, unless that is a regular end."""
    if _errors.is_failure(error) and not isinstance(error, _errors.LeftJob):
        _core.abort_job(_errors.describe(error))


os.register_at_fork(after_in_child=_forget_in_child)
atexit.register(_at_exit)
