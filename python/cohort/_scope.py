"""Opening and ending a scope."""

import contextlib
import multiprocessing
import multiprocessing.util
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Mapping
from datetime import timedelta
from types import TracebackType
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar

from cohort import _core, _watcher, _workers
from cohort._errors import Error, is_failure

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_FORKING_MODULES = ("multiprocessing.popen_fork", "multiprocessing.forkserver")


def _as_text(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, timedelta):
        return str(value.total_seconds())
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)


def open_scope(backend: str, settings: Mapping[str, object], *on_store: Any) -> _core.Scope:
    """Joins a job, or prepares to spawn one. `on_store` is a store, a rank and a world size."""
    texts = {name: _as_text(value) for name, value in settings.items() if value is not None}
    finish_closing()
    _watcher.start()
    try:
        scope = _core.Scope(_as_text(backend), texts, *on_store)
    finally:
        # A process that spawns must have no other thread when it forks.
        if not _core.is_initialized():
            _watcher.stop()
    is_child = multiprocessing.parent_process() is not None
    if is_child and multiprocessing.get_start_method(allow_none=True) != "spawn":
        # Such a child ends in `os._exit`, which the other ranks would take for its death.
        multiprocessing.util.Finalize(None, _close_in_child, (scope,), exitpriority=0)
    return scope


def close_scope(scope: _core.Scope) -> None:
    try:
        scope.close()
    finally:
        if not _core.is_initialized():
            _watcher.stop()


def _close_in_child(scope: _core.Scope) -> None:
    """A child that fails ends at once instead, so that its parent hears of it first."""
    # Python runs this while the child's exception passes or, from 3.12.4 on, with its status known.
    error = sys.exception()
    has_failed = is_failure(error)
    for frame, _ in traceback.walk_stack(sys._getframe()):
        is_forker = frame.f_globals.get("__name__") in _FORKING_MODULES
        if error is None and is_forker and "_run_exitfuncs" in frame.f_code.co_names:
            has_failed = bool(frame.f_locals.get("code"))
            break
    if not has_failed:
        close_scope(scope)


_left_open: list[_core.Scope] = []


def close_scope_later(scope: _core.Scope) -> None:
    """For a rank whose exception may end its process, which should then not wait for the others.

    The scope ends with the process, or before the next one opens.
    """
    _left_open.append(scope)


def finish_closing() -> None:
    while _left_open:
        with contextlib.suppress(Error):  # That job is no longer the program's concern.
            close_scope(_left_open.pop())


os.register_at_fork(after_in_child=_left_open.clear)


class Parallel:
    """The scope of a job, as a context manager.

    With `nproc_per_node`, each `run` spawns that many workers. Without it, entering joins the job
    that a launcher describes, or makes this process the only rank. Other keywords are cohort's
    settings, such as `nnodes`, `master_addr`, `timeout` or `min_ranks`.

    Workers are forks, or with `start_method="spawn"` fresh interpreters, as in `multiprocessing`.
    """

    def __init__(
        self,
        backend: str = "auto",
        nproc_per_node: int | None = None,
        *,
        start_method: Literal["fork", "spawn"] = "fork",
        **settings: object,
    ) -> None:
        if start_method not in ("fork", "spawn"):
            raise Error(f'start_method is {start_method!r}, but must be "fork" or "spawn"')
        self._backend = backend
        self._settings = {**settings, "nproc_per_node": nproc_per_node}
        self._forks = start_method == "fork"
        self._scope: _core.Scope | None = None

    def __enter__(self) -> Self:
        _workers.refuse_while_importing_main()
        self._scope = open_scope(self._backend, self._settings)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        stack: TracebackType | None,
    ) -> None:
        scope, self._scope = self._scope, None
        if scope is None:
            return
        if error is None or not is_failure(error):
            return close_scope(scope)
        _watcher.abort_for(error)
        with contextlib.suppress(Error):
            close_scope(scope)

    def run(
        self,
        function: Callable[Concatenate[int, Arguments], Result],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> list[Result]:
        """Calls `function(local_rank, ...)` on every rank, and returns all results in rank order.

        The results are pickled. If a spawned worker fails, this raises `SpawnError`.
        """
        if self._scope is None:
            raise Error("Parallel.run must be called inside `with cohort.Parallel(...)`")
        if not self._scope.spawns:
            results = self._scope.run(lambda rank: pickle.dumps(function(rank, *args, **kwargs)))
        elif self._forks:
            results = _workers.run_in_forks(self._scope, function, args, kwargs)
        else:
            results = _workers.run_in_fresh_interpreters(self._scope, function, args, kwargs)
        return [pickle.loads(result) for result in results]
