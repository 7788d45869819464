"""Distributed training on NumPy's arrays, DLPack's and other objects.

The free functions are the methods of `Communicator`, for the world. Outside a `Parallel` they act
as if this process were the only rank. `cohort.torch` is the backend for `torch.distributed`.
"""

import os

from cohort import _core
from cohort._communicator import Communicator
from cohort._core import available_backends, generation, is_initialized
from cohort._elastic import Elastic
from cohort._errors import (
    Error,
    LeftJob,
    MismatchError,
    PeerError,
    SpawnError,
    TimeoutError,
    TooFewRanksError,
)
from cohort._scope import Parallel
from cohort._work import Work

__version__ = _core.version()
__all__ = [
    "Communicator",
    "Elastic",
    "Error",
    "LeftJob",
    "MismatchError",
    "Parallel",
    "PeerError",
    "SpawnError",
    "TimeoutError",
    "TooFewRanksError",
    "Work",
    "abort_job",
    "all_gather",
    "all_gather_async",
    "all_reduce",
    "all_reduce_async",
    "all_to_all",
    "all_to_all_async",
    "available_backends",
    "backend",
    "barrier",
    "barrier_async",
    "broadcast",
    "broadcast_async",
    "gather",
    "gather_async",
    "generation",
    "get_local_rank",
    "get_nnodes",
    "get_node_rank",
    "get_nproc_per_node",
    "get_rank",
    "get_world_size",
    "is_initialized",
    "is_main_process",
    "new_group",
    "recv",
    "recv_async",
    "reduce",
    "reduce_async",
    "reduce_scatter",
    "reduce_scatter_async",
    "scatter",
    "scatter_async",
    "send",
    "send_async",
    "world",
]

_core.skip_frames_in(os.fsencode(os.path.dirname(__file__) + os.sep), 2)


def world() -> Communicator:
    """All ranks of the open scope. It raises once that has ended, or its job has regrouped."""
    return Communicator(_core.world())


def abort_job(reason: str) -> None:
    """Fails the job: every rank's calls raise a `PeerError` that names this rank and the reason."""
    _core.abort_job(reason.encode(errors="backslashreplace"))


_current = Communicator(None)
get_rank = _current.get_rank
get_world_size = _current.get_world_size
get_local_rank = _current.get_local_rank
get_nproc_per_node = _current.get_nproc_per_node
get_nnodes = _current.get_nnodes
get_node_rank = _current.get_node_rank
is_main_process = _current.is_main_process
backend = _current.backend
barrier = _current.barrier
barrier_async = _current.barrier_async
all_reduce = _current.all_reduce
all_reduce_async = _current.all_reduce_async
broadcast = _current.broadcast
broadcast_async = _current.broadcast_async
reduce = _current.reduce
reduce_async = _current.reduce_async
all_gather = _current.all_gather
all_gather_async = _current.all_gather_async
gather = _current.gather
gather_async = _current.gather_async
scatter = _current.scatter
scatter_async = _current.scatter_async
reduce_scatter = _current.reduce_scatter
reduce_scatter_async = _current.reduce_scatter_async
all_to_all = _current.all_to_all
all_to_all_async = _current.all_to_all_async
send = _current.send
send_async = _current.send_async
recv = _current.recv
recv_async = _current.recv_async
new_group = _current.new_group
