"""The exceptions of cohort's C++ library, under the same names."""

import traceback

_PREFIX = "cohort: "


class Error(RuntimeError):
    """The base of cohort's errors. A call with bad arguments raises it, and the job can go on."""

    rank: int | None
    """The world rank that caused the error, if there is one."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message if message.startswith(_PREFIX) else _PREFIX + message)
        self.rank = rank


class MismatchError(Error):
    """Ranks made different calls, or disagree on a setting. The job has failed on every rank."""


class PeerError(Error):
    """A rank died, raised or left while it was needed. The job has failed on every rank."""


class TooFewRanksError(PeerError):
    """An elastic job has fewer ranks than `min_ranks`. Those left can still save their state."""


class TimeoutError(Error):
    """A call passed its deadline, or the ranks are deadlocked. The job has failed on every rank."""


class LeftJob(Error):
    """This process is no longer part of its elastic job. Nothing has failed."""


class SpawnError(Error):
    """A spawned job failed. All of its processes have ended."""


for _type in (Error, MismatchError, PeerError, TooFewRanksError, TimeoutError, LeftJob, SpawnError):
    _type.__module__ = "cohort"


def is_failure(error: BaseException | None) -> bool:
    """Whether a process that ends with this exception, or with none, has failed."""
    return bool(error.code) if isinstance(error, SystemExit) else error is not None


def describe(error: BaseException) -> bytes:
    """What the other ranks and a spawning parent are told of an exception."""
    if isinstance(error, Error):
        text = str(error).removeprefix(_PREFIX)
    else:
        summary = traceback.format_exception_only(error)[0].strip()
        text = summary + "\n" + "".join(traceback.format_exception(error)).rstrip()
    return text.encode(errors="backslashreplace")
