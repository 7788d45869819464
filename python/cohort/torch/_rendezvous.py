"""Supplies what PyTorch's rendezvous lacks under mpirun, srun and cohort's other launchers.

PyTorch wants RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, which those do not set. If it has what
it needs, nothing here has any effect.
"""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlencode

import torch.distributed as dist

import cohort
from cohort import _core, _scope

_Meeting = tuple[dist.Store, int, int]
_Handler = Callable[..., Iterator[_Meeting]]


class _Completing:
    """Stands in front of PyTorch's handler for one kind of init_method."""

    def __init__(self, original: _Handler) -> None:
        self._original = original

    def __call__(self, url: str, **options: Any) -> Iterator[_Meeting]:
        _scope.finish_closing()
        base, _, query = url.partition("?")
        given = dict(parse_qsl(query))
        is_env = base.startswith("env:")
        rank = given.get("rank") or (os.environ.get("RANK") if is_env else None)
        size = given.get("world_size") or (os.environ.get("WORLD_SIZE") if is_env else None)
        has_address = not is_env or all(map(os.environ.get, ("MASTER_ADDR", "MASTER_PORT")))
        # Inside a Parallel, MASTER_PORT is cohort's own.
        is_in_parallel = is_env and cohort.is_initialized() and not dist.is_initialized()
        if rank and size and has_address and not is_in_parallel:
            return self._original(url, **options)

        if cohort.is_initialized():
            launched = cohort.get_rank(), cohort.get_world_size()
        else:
            launched = _core.launched_as() or (-1, -1)
        fits = rank in (None, "", str(launched[0])) and (
            size in (None, "", str(launched[1])) or launched[1] == 0
        )
        if launched[0] < 0 or not fits:
            return self._original(url, **options)
        if has_address and launched[1] != 0 and not is_in_parallel:
            given.update(rank=str(launched[0]), world_size=str(launched[1]))
            return self._original(f"{base}?{urlencode(given)}", **options)
        return iter([_meet_through_cohort(base, options.get("timeout", dist.default_pg_timeout))])


def _meet_through_cohort(init_method: str, timeout: timedelta) -> _Meeting:
    """Rank 0 serves a store on any free port, and a scope of cohort's tells the others where."""
    with contextlib.ExitStack() as stack:
        if not cohort.is_initialized():
            # This scope carries one message, for which no GPU needs to be started.
            backend = "gloo" if "gloo" in cohort.available_backends() else "auto"
            stack.enter_context(cohort.Parallel(backend, init_method=init_method))
        rank, size, host = cohort.get_rank(), cohort.get_world_size(), _core.node_address()
        if rank == 0:
            store = dist.TCPStore(host, 0, size, True, timeout, wait_for_workers=False)
            cohort.broadcast((host, store.port))
        else:
            host, port = cohort.broadcast((host, 0))
            store = dist.TCPStore(host, port, size, False, timeout)
    return store, rank, size


def install() -> None:
    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    for scheme in ("env", "tcp", "file"):
        if not isinstance(handlers[scheme], _Completing):
            handlers[scheme] = _Completing(handlers[scheme])
