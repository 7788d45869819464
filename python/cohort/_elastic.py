"""Training that goes on in memory when ranks die, leave or join."""

import pickle
from collections.abc import Callable, MutableMapping, MutableSequence
from typing import Any

from cohort import _core
from cohort._arguments import is_array, view_of
from cohort._errors import Error


class Elastic:
    """The state of a training loop, which all ranks hold alike, and the loop that changes it.

    The setting `min_ranks` makes a job elastic. Without it the same code runs, and a lost rank ends
    the job.
    """

    def __init__(self, first_step: int = 0) -> None:
        self._elastic = _core.Elastic(first_step)

    def track(self, name: str, state: Any) -> None:
        """Makes an object part of the state. It is updated in place when this rank needs another's.

        It is an array, a dict or list of picklable values, or has `state_dict` and
        `load_state_dict`. All ranks track the same names in the same order, before `run`.
        """
        if is_array(state):
            return self._elastic.track_array(name, view_of(state, is_written=True))
        if hasattr(state, "state_dict") and hasattr(state, "load_state_dict"):
            save, load = state.state_dict, state.load_state_dict
        elif isinstance(state, MutableMapping | MutableSequence):
            save, load = lambda: state, lambda contents: _refill(state, contents)
        else:
            raise Error(
                f"Elastic: {name!r} cannot be tracked, since a {type(state).__name__} cannot be "
                "changed in place; put it into a dict, and track that"
            )
        self._elastic.track_object(
            name,
            f"a {type(state).__name__}",
            lambda: pickle.dumps(save()),
            lambda pickled: load(pickle.loads(pickled)),
        )

    def run(self, body: Callable[[], object], *, stream: int = 0) -> None:
        """Gives all ranks one state and calls `body`, and again after each regrouping.

        `body` must let cohort's errors pass. This raises `TooFewRanksError` if fewer than
        `min_ranks` remain, and `LeftJob` on a rank that leaves.
        """
        self._elastic.run(body, stream)

    def commit(self, apply: Callable[[], object]) -> None:
        """Counts a step, and calls `apply`, which alone changes the state, and makes no call."""
        self._elastic.commit(apply)

    def step(self) -> int:
        """The number of commits in the state, counted from `first_step`."""
        return self._elastic.step()

    def generation(self) -> int:
        """How often the job has regrouped."""
        return _core.generation()


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, MutableMapping):
        container.update(contents)
    else:
        container.extend(contents)
