"""Makes cohort known to torch.distributed, and makes its process groups."""

import dataclasses
import os
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

import _cohort_autoload
from cohort import _core
from cohort._errors import Error

_OLDEST = (2, 14)


@dataclasses.dataclass(frozen=True)
class Options:
    """For `pg_options` of `init_process_group`: cohort's backend, and its settings by name."""

    backend: str = "auto"
    settings: Mapping[str, object] = dataclasses.field(default_factory=dict)


def register() -> None:
    _register_as("cohort")


def serve_gloo() -> None:
    """Has cohort serve the name "gloo" too, here and in the processes that this one starts."""
    _register_as("gloo")
    os.environ[_cohort_autoload.VARIABLE] = "1"


def _register_as(name: str) -> None:
    if torch.__version__ < _OLDEST:
        raise Error(f"cohort.torch needs PyTorch 2.14 or later, and this is {torch.__version__}")
    from cohort.torch import _groups, _rendezvous

    def create(request: Any, options: object) -> dist.ProcessGroup:
        if name == "cohort" and "ignite.distributed" in sys.modules:
            warnings.warn(
                'cohort: ignite\'s auto_model does not wrap a model for the backend "cohort", so '
                'ranks would train apart; call cohort.torch.serve_gloo() and ask for "gloo"',
                stacklevel=1,
            )
        chosen = options if isinstance(options, Options) else Options()
        return _groups.create(name, request, chosen.backend, chosen.settings)

    dist.Backend.register_backend(name, create, extended_api=True, devices=["cpu", "cuda"])
    _rendezvous.install()
    _skip_library_frames()


def _skip_library_frames() -> None:
    """Errors name a line of the program or, on a thread that has none, of PyTorch's that calls."""
    pytorch, python = os.path.dirname(torch.__file__), os.path.dirname(os.__file__)
    _core.skip_frames_in(os.fsencode(pytorch + os.sep), 1)
    for plumbing in (
        f"{pytorch}/distributed/c10d_logger.py",
        f"{pytorch}/distributed/distributed_c10d.py",
        *(f"{python}/{name}" for name in ("concurrent/", "contextlib.py", "multiprocessing/")),
        f"{python}/threading.py",
    ):
        _core.skip_frames_in(os.fsencode(plumbing), 2)
