"""Shows calls in PyTorch's profiler, under the names and in the form that Gloo's have."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cohort import _completions
from cohort.torch._work import EndedWork, Work

# The events of the methods that have another name.
_EVENTS = {
    "all_gather_single": "all_gather",
    "all_to_all_single": "all_to_all",
    "allgather": "all_gather",
    "allgather_coalesced": "all_gather",
    "allreduce": "all_reduce",
    "allreduce_coalesced": "all_reduce",
    "allreduce_sparse": "sparse_all_reduce",
    "alltoall": "all_to_all",
    "recv_anysource": "recvAnySource",
}


def _inputs(arguments: Sequence[Any]) -> list[torch.Tensor]:
    """A method's input is the last of its arguments that holds tensors."""
    for argument in reversed(arguments):
        while isinstance(argument, list) and argument and isinstance(argument[0], list):
            argument = argument[0]
        tensors = argument if isinstance(argument, list) else [argument]
        if all(isinstance(each, torch.Tensor) for each in tensors) and tensors:
            return tensors
    return []


def record(
    backend: str, method: str, arguments: Sequence[Any], run: Callable[[], EndedWork]
) -> EndedWork:
    """The event ends with the call, on another thread, which makes it an async one."""
    name = f"{backend}:{_EVENTS.get(method, method)}"
    event = torch.autograd._record_function_with_args_enter(name, *_inputs(arguments))
    try:
        work = run()
    except BaseException:
        torch.autograd._record_function_with_args_exit(event)
        raise
    has_ended = threading.Event()

    def end() -> None:
        torch.autograd._record_function_with_args_exit(event)
        has_ended.set()

    def await_end() -> None:
        # The profiler may be stopped next. A missing event is better than a hang, though.
        if not _completions.is_callback_thread():
            has_ended.wait(1)

    if isinstance(work, Work):
        _completions.when_done(work.last_call, end)
        work.after_wait = await_end
    else:
        _completions.when_done(None, end)
        await_end()
    return work
