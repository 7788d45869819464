"""usage: upstream.py cohort|gloo REPORT [PART PARTS | TEST...]

Runs PyTorch's own distributed_test from the installed PyTorch, on three ranks. REPORT gets a JSON
object with the lists "passed" and "skipped", and "failed", which has each failure's text.

The suite decides by the backend's name what to run, so cohort takes part under the name "gloo".
"""

import json
import multiprocessing
import os
import sys
import tempfile
import unittest

os.environ.update(BACKEND="gloo", WORLD_SIZE="3", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
FOLDER = tempfile.TemporaryDirectory()
os.environ["INIT_METHOD"] = f"file://{FOLDER.name}/store"
tempfile.tempdir = FOLDER.name

from torch.testing._internal import common_distributed  # noqa: E402

# The tests of subgroups ask for eight ranks, and need three.
common_distributed.skip_if_small_worldsize = lambda test: test

from torch.testing._internal.distributed import distributed_test  # noqa: E402


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # A fork saves each rank the seconds that importing PyTorch takes.
        self._start_processes(multiprocessing.get_context("fork").Process)

    def _join_processes(self, fn):
        super()._join_processes(fn)
        # The suite itself looks at rank 0's status only.
        statuses = [process.exitcode for process in self.processes]
        assert fn in self.skip_return_code_checks or not any(statuses), statuses


def main(backend, report, *selection):
    if backend == "cohort":
        import cohort.torch

        cohort.torch.serve_gloo()
    names = unittest.defaultTestLoader.getTestCaseNames(Suite)
    if selection and selection[0].isdigit():
        names = names[int(selection[0]) :: int(selection[1])]
    elif selection:
        names = selection
    outcome = {"passed": [], "skipped": [], "failed": {}}
    for name in names:
        result = unittest.TestResult()
        Suite(name).run(result)
        if problems := result.errors + result.failures:
            outcome["failed"][name] = problems[0][1]
        else:
            outcome["skipped" if result.skipped else "passed"].append(name)
    with open(report, "w") as file:
        json.dump(outcome, file, indent=1)


if __name__ == "__main__":
    main(*sys.argv[1:])
