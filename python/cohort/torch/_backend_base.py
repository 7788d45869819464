"""One process group's communicator: its life, and the way from a call on it to a `Work`."""

import os
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend as _Base

from cohort import _core
from cohort._core import Operation
from cohort._errors import Error
from cohort.torch._roll_call import RollCall
from cohort.torch._tensors import Operands
from cohort.torch._work import EndedWork, SeveralWorks, Work

_Tensors = list[torch.Tensor]
_NO_TIME = timedelta(0)


def timeout_in_seconds(timeout: timedelta) -> float | None:
    """None leaves it to cohort, whose variable counts for more than PyTorch's default."""
    if timeout == dist.default_pg_timeout and os.environ.get("COHORT_TIMEOUT"):
        return None
    return max(timeout.total_seconds(), 0.001)


class _Capabilities(_Base):
    """PyTorch 2.14 and 2.15 crash when they read one of these that a Python backend inherits."""

    supports_coalescing = False
    supports_reconfigure = False
    supports_shrinking = False
    supports_splitting = False
    supports_time_estimate = False
    supports_window = False

    def __init__(self, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._options = _Base.Options("cohort", timeout)

    @property
    def options(self) -> Any:
        return self._options

    def getBackendName(self) -> str:
        # Even where it serves "gloo": DDP's C++ would take it for an object of Gloo's class.
        return "cohort"


class BackendForGpus(_Capabilities):
    """What PyTorch is shown for CUDA, so that `batch_isend_irecv` makes one batch there."""

    supports_coalescing = True


class _Coalesced:
    """The calls between `start_coalescing` and `end_coalescing`."""

    def __init__(self) -> None:
        self.started: list[EndedWork] = []
        # Transfers on a GPU are held back, to start as one batch.
        self.transfers: list[tuple[bool, _core.View, int]] = []
        self.operands = Operands()


class _PerThread(threading.local):
    latest: EndedWork | None = None
    coalesced: _Coalesced | None = None


class BackendBase(_Capabilities):
    """`release` is called once, when the group has been shut down."""

    def __init__(
        self,
        served_name: str,
        comm: _core.Communicator,
        store: dist.Store,
        timeout: timedelta,
        release: Callable[[], None],
    ) -> None:
        self._rank, self._size = comm.get_rank(), comm.get_world_size()
        super().__init__(self._rank, self._size, timeout)
        self.served_name = served_name
        self._roll_call = RollCall(store, self._rank, self._size)
        self.open_comm: _core.Communicator | None = comm
        self.seconds = timeout_in_seconds(timeout)
        self._release = release
        self._thread = _PerThread()
        self.calls = 0
        self.unsettled: list[Work] = []  # Collectives whose results are still to be copied.

    @property
    def _comm(self) -> _core.Communicator:
        if self.open_comm is None:
            raise Error("this process group has been destroyed")
        return self.open_comm

    def set_name(self, name: str) -> None:
        self._comm.set_name(name[:50])

    def set_timeout(self, timeout: timedelta) -> None:
        self.seconds = timeout_in_seconds(timeout)
        self._options._timeout = timeout

    _set_default_timeout = set_timeout

    def shutdown(self) -> None:
        if self.open_comm is not None:
            self.open_comm = None
            self._release()

    def abort(self) -> None:
        _core.abort_job(b"it aborted a process group")
        self.shutdown()

    def _get_sequence_number_for_group(self) -> int:
        return self.calls

    def _set_sequence_number_for_group(self) -> None:
        pass

    def own_work_for(self, wrapped: Any) -> Any:
        """The `Work` of the call that this thread has just made through the dispatcher."""
        own, self._thread.latest = self._thread.latest, None
        return wrapped if own is None else own

    # From PyTorch's options and tensors to a call, and from that to a Work.

    def _manner(self, options: Any, operands: Operands) -> tuple[float | None, int, bool]:
        self.calls += 1
        timeout = options.timeout
        seconds = timeout.total_seconds() if timeout > _NO_TIME else self.seconds
        return seconds, operands.stream(), options.asyncOp

    def _work(
        self, calls: Sequence[_core.Pending | None], operands: Operands, tensors: _Tensors
    ) -> EndedWork:
        if not calls:
            return EndedWork(tensors)
        if calls[0] is None:
            # A program may take the end of a blocking call as that of all earlier ones.
            while self.unsettled:
                self.unsettled.pop(0).wait()
            operands.copy_results()
            return EndedWork(tensors)
        self.unsettled = [work for work in self.unsettled if not work.is_completed()]
        has_copies = bool(operands.copies)
        work = Work([call for call in calls if call is not None], operands, tensors)
        if has_copies:
            self.unsettled.append(work)
        return self._started(work)

    def _started(self, work: Work) -> Work:
        if self._thread.coalesced is not None:
            self._thread.coalesced.started.append(work)
        return work

    def _collective(
        self,
        operation: Operation,
        options: Any,
        operands: Operands,
        source: _core.View | None,
        target: _core.View | None,
        tensors: _Tensors,
        *how: Any,
        **details: Any,
    ) -> EndedWork:
        manner = self._manner(options, operands)
        call = self._comm.collective(operation, source, target, *manner, *how, **details)
        return self._work((call,), operands, tensors)

    def start_coalescing(self) -> None:
        self._thread.coalesced = _Coalesced()

    def end_coalescing(self) -> EndedWork:
        batch, self._thread.coalesced = self._thread.coalesced or _Coalesced(), None
        if batch.transfers:
            call = self._comm.start_transfers(
                batch.transfers, self.seconds, batch.operands.stream()
            )
            batch.started.append(Work((call,), batch.operands, []))
        return batch.started[0] if len(batch.started) == 1 else SeveralWorks(batch.started)
