"""The Python side of spawned workers, which are forks or fresh interpreters."""

import multiprocessing.spawn
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cohort import _core, _watcher
from cohort._errors import Error

_Function = Callable[..., object]
_is_importing_main = False


def _work(
    function: _Function, local_rank: int, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bytes:
    _watcher.start()
    try:
        return pickle.dumps(function(local_rank, *args, **kwargs))
    finally:
        # The process ends without the interpreter's own ending.
        _watcher.stop()
        _watcher.flush_output()


def run_in_forks(
    scope: _core.Scope, function: _Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[bytes]:
    def work_in_fork(local_rank: int) -> bytes:
        # The library has set RANK and its kin behind Python's back.
        os.environb.update(_core.environment())
        # OpenMP's threads are gone after a fork, and GNU's OpenMP would wait for them for ever.
        if (torch := sys.modules.get("torch")) is not None:
            torch.set_num_threads(1)
        return _work(function, local_rank, args, kwargs)

    _watcher.flush_output()
    return scope.run(work_in_fork)


def run_in_fresh_interpreters(
    scope: _core.Scope, function: _Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[bytes]:
    try:
        call = pickle.dumps((function, args, kwargs))
    except (AttributeError, TypeError, pickle.PicklingError) as error:
        raise Error(
            'with start_method="spawn", the function must be defined at the top of a module, '
            f"and it and its arguments must be picklable: {error}"
        ) from error
    everything = multiprocessing.spawn.get_preparation_data("cohort")
    wanted = ("sys_path", "sys_argv", "init_main_from_name", "init_main_from_path")
    preparation = {key: everything[key] for key in wanted if key in everything}
    # With -P, no file in the working directory can take the place of a module.
    start = "import sys; sys.path.append(sys.argv[1]); import cohort; cohort._core.run_if_worker()"
    command = [sys.executable, "-P", "-c", start, str(Path(__file__).parents[1])]
    return scope.run_fresh(list(map(os.fsencode, command)), pickle.dumps((preparation, call)))


def run_task(local_rank: int, task: bytes) -> bytes:
    """The compiled module calls this in a fresh interpreter that has joined its job."""
    global _is_importing_main
    preparation, call = pickle.loads(task)
    _is_importing_main = True
    multiprocessing.spawn.prepare(preparation)
    _is_importing_main = False
    function, args, kwargs = pickle.loads(call)
    return _work(function, local_rank, args, kwargs)


def refuse_while_importing_main() -> None:
    if _is_importing_main:
        raise Error(
            'with start_method="spawn", each worker imports the main script, so the script must '
            'open its Parallel under `if __name__ == "__main__":`'
        )
