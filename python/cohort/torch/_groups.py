"""Maps PyTorch's process groups onto one scope of cohort's, and groups within it.

The first process group opens the scope on its store, and the last one to end closes it.
"""

import os
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from cohort import _core, _errors, _scope
from cohort.torch._backend import Backend
from cohort.torch._backend_base import timeout_in_seconds
from cohort.torch._process_group import ProcessGroup


class _Job:
    def __init__(self, scope: _core.Scope | None, global_ranks: list[int]) -> None:
        self.scope = scope  # None if the program has opened it itself.
        self.global_ranks = global_ranks  # PyTorch's rank for each of the scope's.
        self.process_groups = 0


_job: _Job | None = None


def create(
    name: str, request: Any, backend: str, settings: Mapping[str, object]
) -> dist.ProcessGroup:
    """`request` is what PyTorch hands to a backend with its extended API."""
    global _job
    rank, size = request.group_rank, request.group_size
    members = list(request.global_ranks_in_group or range(size))
    timeout = timeout_in_seconds(request.timeout)
    _scope.finish_closing()
    if not _core.is_initialized():
        device = request.process_group.bound_device_id
        defaults = {"timeout": timeout, "device_ids": None if device is None else device.index}
        if request.timeout != dist.default_pg_timeout:
            defaults["startup_timeout"] = timeout
        scope = _scope.open_scope(backend, {**defaults, **settings}, request.store, rank, size)
        _job = _Job(scope, members)
        comm = _core.world()
    else:
        _job = _job or _adopt_open_scope(members, rank)
        comm = _core.world().new_group_among(_ranks_in_scope(_job, members), timeout)
    job = _job
    job.process_groups += 1
    operations = Backend(name, comm, request.store, request.timeout, lambda: _release(job))
    group = ProcessGroup(request.store, operations)
    group.bound_device_id = request.process_group.bound_device_id
    return group


def _adopt_open_scope(members: list[int], rank: int) -> _Job:
    world = _core.world()
    if members[rank] != world.get_rank() or max(members) >= world.get_world_size():
        raise _errors.Error(
            f"PyTorch makes this process rank {members[rank]} in a group of {len(members)}, but in "
            f"the open cohort.Parallel it is rank {world.get_rank()} of {world.get_world_size()}"
        )
    return _Job(None, list(range(world.get_world_size())))


def _ranks_in_scope(job: _Job, members: list[int]) -> list[int]:
    index = {member: rank for rank, member in enumerate(job.global_ranks)}
    if strangers := [member for member in members if member not in index]:
        raise _errors.Error(
            f"rank {strangers[0]} was not in this process's first group on cohort, within which "
            "all later ones must lie; first make a group of all ranks on cohort"
        )
    return [index[member] for member in members]


def _release(job: _Job) -> None:
    global _job
    job.process_groups -= 1
    if job.process_groups != 0 or job is not _job:
        return
    _job = None
    if job.scope is None:
        return
    # The usual `finally: destroy_process_group()` must not hold an exception up, nor hide it.
    passing = sys.exception()
    if _errors.is_failure(passing) and not isinstance(passing, _errors.Error):
        return _scope.close_scope_later(job.scope)
    try:
        _scope.close_scope(job.scope)
    except _errors.TimeoutError as error:
        # The rank that waited has raised it, and this one had no call left to make.
        warnings.warn(str(error), stacklevel=1)


def _forget_in_child() -> None:
    global _job
    _job = None


os.register_at_fork(after_in_child=_forget_in_child)
