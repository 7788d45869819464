"""Starts the `cohort` command, which is a program inside this package."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from cohort import _core


def main() -> NoReturn:
    # `cohort run` starts scripts with this interpreter, even if its environment is not activated.
    os.environ.setdefault("PYTHON_EXEC", sys.executable)
    # Python ignores these two, which the command and its workers would inherit.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    program = str(Path(_core.__file__).parent / "bin" / "cohort")
    os.execv(program, [program, *sys.argv[1:]])


if __name__ == "__main__":
    main()
