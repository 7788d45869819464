"""The handle that PyTorch gets for a call."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from cohort import _completions, _core, _errors
from cohort.torch._tensors import Operands

_Tensors = list[torch.Tensor]


class EndedWork(dist.Work):
    """For a blocking call. On a GPU that has been enqueued on the current stream."""

    def __init__(self, tensors: _Tensors) -> None:
        dist.Work.__init__(self)
        self._tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> BaseException | None:
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> _Tensors:
        return self._tensors

    def get_future(self) -> Any:
        future: Any = torch.futures.Future()
        future.set_result(self._tensors)
        return future

    def get_future_result(self) -> Any:
        outcomes = {True: c10d.WorkResult.SUCCESS, False: c10d.WorkResult.COMM_ERROR}
        return self.get_future().then(lambda _: outcomes[self.is_success()])


class SeveralWorks(EndedWork):
    def __init__(self, works: Sequence[EndedWork]) -> None:
        super().__init__([tensor for work in works for tensor in work.result()])
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def exception(self) -> BaseException | None:
        return next(filter(None, (work.exception() for work in self._works)), None)

    def get_future(self) -> Any:
        futures = torch.futures.collect_all([work.get_future() for work in self._works])
        return futures.then(lambda _: self.wait() and self._tensors)


@functools.cache
def _stream_for_results(gpu: torch.device) -> Any:
    """It waits for calls in place of the program's streams, which would lose their overlap."""
    return torch.cuda.Stream(gpu)


class Work(EndedWork):
    """For async calls, which end in order. Their results are "settled" once, by the first thread
    that comes: copied to where they belong, and given to the future."""

    def __init__(
        self, calls: Sequence[_core.Pending], operands: Operands, tensors: _Tensors
    ) -> None:
        super().__init__(tensors)
        self.last_call = calls[-1]
        self.after_wait: Callable[[], object] | None = None
        self._calls = calls
        self._operands = operands
        self._lock = threading.Lock()  # Guards the rest.
        self._is_settled = False
        self._error: _errors.Error | None = None
        self._promise: Any = None
        self._future: Any = None
        self._event: Any = None  # On a GPU, it marks the settled results.
        # The program may never wait, and learn of the end in another way.
        if operands.copies:
            _completions.when_done(calls[-1], self._settle)

    def _settle(self) -> None:
        gpu = self._operands.gpu
        stream = None if gpu is None else _stream_for_results(gpu)
        error = None
        try:
            for call in self._calls:
                call.wait() if stream is None else call.order_stream(stream.cuda_stream)
        except _errors.Error as failure:
            error = failure
        with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
            with self._lock:
                if self._is_settled:
                    return
                if error is None:
                    self._copy_results(stream)
                self._error, self._is_settled, promise = error, True, self._promise
            if promise is not None:
                promise.set_result(error or self._tensors)

    def _copy_results(self, stream: Any) -> None:
        if stream is None:
            return self._operands.copy_results()
        for source, target in self._operands.copies:
            source.record_stream(stream)
            target.record_stream(stream)
        self._operands.copy_results()
        self._event = stream.record_event()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout is not None and timeout > timedelta(0):
            self._poll_for(timeout.total_seconds())
        self._settle()
        if self._future is not None and not self._future.done():
            # Another thread has settled the results, and is about to complete it.
            with contextlib.suppress(RuntimeError):
                self._future.wait()
        if self.after_wait is not None:
            self.after_wait()
        if self._error is not None:
            raise self._error
        self._order_current_stream()
        return True

    def _order_current_stream(self) -> None:
        if self._event is not None:
            torch.cuda.current_stream(self._operands.gpu).wait_event(self._event)

    def _poll_for(self, seconds: float) -> None:
        began = time.monotonic()
        while not self.last_call.done():
            waited = time.monotonic() - began
            if waited >= seconds:
                raise _errors.TimeoutError(
                    f"the wait has reached its timeout of {seconds:g} s; the call goes on"
                )
            time.sleep(min(waited / 8, 0.005))

    def is_completed(self) -> bool:
        if not self.last_call.done():
            return False
        self._settle()
        return True

    def exception(self) -> BaseException | None:
        return self._error if self.is_completed() else None

    def _source_rank(self) -> int:
        return self._calls[0].sender

    source_rank = _source_rank

    def get_future(self) -> Any:
        with self._lock:
            if self._future is not None:
                return self._future
            gpu = self._operands.gpu
            promise: Any = torch.futures.Future(devices=None if gpu is None else [gpu])
            # An exception that is set on a future stays in Python, and DDP's C++ would take it for
            # the result. One that a callback raises is a real error.
            self._promise, self._future = promise, promise.then(_unwrap)
            is_settled = self._is_settled
        if is_settled:
            self._order_current_stream()
            promise.set_result(self._error or self._tensors)
        elif _completions.is_callback_thread():
            # A hook such as PowerSGD's waits for this future, which only this thread would settle.
            self._settle()
        else:
            _completions.when_done(self.last_call, self._settle)
        return self._future


def _unwrap(promise: Any) -> Any:
    outcome = promise.value()
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome
