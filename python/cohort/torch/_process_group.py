"""The process group that PyTorch gets.

Its methods lead to the `Backend` in one of two ways. Where PyTorch's dispatcher has something to
add, as for a tensor subclass, a mode or a hook, they go through it. Otherwise they go straight
there, since the dispatcher takes longer than a small call. In both cases they return the backend's
own `Work`: PyTorch 2.14 and 2.15 wrap it in one that cannot tell whether it is complete, or whom it
received from.
"""

import inspect
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from cohort.torch._backend import Backend
from cohort.torch._backend_base import BackendBase, BackendForGpus
from cohort.torch._tensors import quick_all_reduce
from cohort.torch._work import EndedWork, SeveralWorks, Work

_Base = dist.ProcessGroup
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_ALL_REDUCE_CODE = inspect.unwrap(dist.all_reduce).__code__
_has_dispatch_mode = torch._C._len_torch_dispatch_stack
_is_transforming = torch._C._are_functorch_transforms_active
_is_profiling = torch.autograd._profiler_enabled


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, store: dist.Store, backend: Backend) -> None:
        super().__init__(store, backend.rank(), backend.size())
        self._backend = backend
        self._backend_for_gpus = BackendForGpus(self.rank(), self.size(), backend.options._timeout)
        self._has_hooks_on_calls = os.environ.get("TORCH_DIST_NAN_CHECK") == "1"
        self._name = self._description = ""
        self._set_default_backend(_Base.BackendType.CUSTOM)
        for device in ("cpu", "cuda"):
            self._register_backend(torch.device(device), _Base.BackendType.CUSTOM, backend)

    def _needs_dispatcher(self) -> bool:
        return bool(
            self._has_hooks_on_calls
            or _has_dispatch_mode()
            or _is_profiling()
            or _is_transforming()
        )

    def allreduce(self, *args: Any, **kwargs: Any) -> Any:
        backend, caller = self._backend, sys._getframe().f_back
        # This caller passes one tensor and no timeout, and unlike C++ can do without a Work.
        if caller is not None and caller.f_code is _ALL_REDUCE_CODE:
            (tensor,), options = args
            comm = backend.open_comm
            if (
                type(tensor) in _PLAIN_TYPES
                and comm is not None
                and not (backend.unsettled or self._has_hooks_on_calls)
                and not (_has_dispatch_mode() or _is_profiling() or _is_transforming())
                and quick_all_reduce(comm, tensor, options, backend.seconds)
            ):
                backend.calls += 1
                return None
        is_usual = (
            len(args) == 2 and type(args[0]) is list and type(args[1]) is dist.AllreduceOptions
        )
        if is_usual and not self._needs_dispatcher() and _are_plain(args[0]):
            return backend.run_allreduce(*args)
        return backend.own_work_for(_Base.allreduce(self, *args, **kwargs))

    def barrier(self, *args: Any, **kwargs: Any) -> Any:
        if list(kwargs) == ["opts"] and not self._needs_dispatcher():
            return self._backend.run_barrier(kwargs["opts"])
        return self._backend.own_work_for(_Base.barrier(self, *args, **kwargs))

    def register_pre_hook(self, *args: Any, **kwargs: Any) -> Any:
        self._has_hooks_on_calls = True
        return super().register_pre_hook(*args, **kwargs)

    def register_post_hook(self, *args: Any, **kwargs: Any) -> Any:
        self._has_hooks_on_calls = True
        return super().register_post_hook(*args, **kwargs)

    def _get_backend(self, device: torch.device) -> Any:
        return self._backend_for_gpus if device.type == "cuda" else super()._get_backend(device)

    def _start_coalescing(self, device: torch.device) -> None:
        self._backend.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Any:
        return self._backend.end_coalescing()

    # PyTorch's C++ calls these by name.

    def getBackendName(self) -> str:
        return self._backend.getBackendName()

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
        if description not in ("undefined", "default_pg"):
            self._backend.set_name(description)


def _are_plain(arguments: Iterable[Any]) -> bool:
    for each in arguments:
        if type(each) is list:
            if not _are_plain(each):
                return False
        elif isinstance(each, torch.Tensor) and (type(each) not in _PLAIN_TYPES or each.is_meta):
            return False
    return True


def _forward(name: str, first: type, last: type) -> Callable[..., Any]:
    """`first` and `last` are the types of those arguments in the form that the backend takes."""
    inherited, run = getattr(_Base, name), getattr(Backend, "run_" + name)
    count = run.__code__.co_argcount - 1

    def method(self: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        is_usual = len(args) == count and isinstance(args[0], first) and type(args[-1]) is last
        if is_usual and not kwargs and not self._needs_dispatcher() and _are_plain(args[:-1]):
            return run(self._backend, *args)
        return self._backend.own_work_for(inherited(self, *args, **kwargs))

    # pybind11 calls an override again from C++, unless the calling frame has the override's name.
    method.__code__ = method.__code__.replace(co_name=name, co_qualname=name)
    method.__name__ = name
    return method


for _name, _first, _last in (
    ("all_gather_single", torch.Tensor, c10d.AllgatherOptions),
    ("all_gather_single_coalesced", list, c10d.AllgatherOptions),
    ("all_to_all_single", torch.Tensor, c10d.AllToAllOptions),
    ("allgather", list, c10d.AllgatherOptions),
    ("allgather_coalesced", list, c10d.AllgatherOptions),
    ("allreduce_coalesced", list, c10d.AllreduceCoalescedOptions),
    ("alltoall", list, c10d.AllToAllOptions),
    ("broadcast", list, c10d.BroadcastOptions),
    ("gather", list, c10d.GatherOptions),
    ("recv", list, int),
    ("recv_anysource", list, int),
    ("reduce", list, c10d.ReduceOptions),
    ("reduce_scatter", list, c10d.ReduceScatterOptions),
    ("reduce_scatter_single", torch.Tensor, c10d.ReduceScatterOptions),
    ("reduce_scatter_single_coalesced", list, c10d.ReduceScatterOptions),
    ("scatter", list, c10d.ScatterOptions),
    ("send", list, int),
):
    setattr(ProcessGroup, _name, _forward(_name, _first, _last))


def _hide_from_compiler(*classes: type) -> None:
    """torch.compile runs Gloo's methods as they are, since they are C++. These must be so too."""
    frames = torch._C._dynamo.eval_frame
    skip_with_callees = frames._FrameExecStrategy(
        frames._FrameAction.SKIP, frames._FrameAction.SKIP
    )
    for member in (member for each in classes for member in vars(each).values()):
        if inspect.isfunction(member):
            frames.set_code_exec_strategy(member.__code__, skip_with_callees)


_hide_from_compiler(ProcessGroup, Backend, BackendBase, EndedWork, SeveralWorks, Work)
