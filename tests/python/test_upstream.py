"""PyTorch's own distributed_test. docs/pytorch.md says why these few fail."""

import contextlib
import json
import re
import sys
from pathlib import Path

from support import ROOT, started

# Its tests mostly sleep, so several parts run at once.
PARTS = 4


def test_only_the_tests_that_the_manual_lists_fail(tmp_path):
    command = [sys.executable, Path(__file__).with_name("upstream.py"), "cohort"]
    with contextlib.ExitStack() as stack:
        parts = [
            stack.enter_context(started([*command, tmp_path / str(part), part, PARTS], tmp_path))
            for part in range(PARTS)
        ]
        for part in parts:
            output = part.communicate(timeout=600)[0]
            assert part.returncode == 0, output
    reports = [json.loads((tmp_path / str(part)).read_text()) for part in range(PARTS)]
    failed = {name: text for report in reports for name, text in report["failed"].items()}
    listed = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/pytorch.md").read_text()))
    assert {name: text for name, text in failed.items() if name not in listed} == {}
    assert set(failed) == listed
    assert sum(len(report["passed"]) for report in reports) >= 106
