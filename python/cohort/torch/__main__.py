"""usage: python -m cohort.torch [-m] SCRIPT [ARGUMENTS...]

Runs a program, or with -m a module, with cohort serving the backend "gloo" of torch.distributed.
"""

import os
import runpy
import sys
import types
from pathlib import Path

from cohort.torch import serve_gloo


def main() -> None:
    arguments = sys.argv[1:]
    # Some launchers put this before the script's arguments, and so before the script.
    passed_on = [arguments.pop(0)] if arguments[:1] and _is_local_rank(arguments[0]) else []
    is_module = arguments[:1] == ["-m"]
    arguments = arguments[is_module:]
    if arguments[:1] in (["-h"], ["--help"]):
        return print(__doc__, end="")
    if not arguments or arguments[0].startswith("-"):
        print(__doc__, end="", file=sys.stderr)
        sys.exit(2)
    program = arguments[0]
    if not is_module and (not os.path.exists(program) or os.path.isdir(program)):
        print(f"cohort: there is no script {program!r}", file=sys.stderr)
        sys.exit(2)

    serve_gloo()
    sys.argv = [program, *passed_on, *arguments[1:]]
    # As under Python itself, the program stays `__main__` for its threads and exit handlers.
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    if is_module:
        return runpy._run_module_as_main(program)  # type: ignore[attr-defined,no-any-return]
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(program))
    module.__file__ = os.path.abspath(program)
    exec(compile(Path(program).read_bytes(), module.__file__, "exec"), vars(module))


def _is_local_rank(argument: str) -> bool:
    return argument.startswith(("--local-rank=", "--local_rank="))


if __name__ == "__main__":
    main()
