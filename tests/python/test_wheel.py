"""The installed wheel: what it holds, and that it needs nothing of the machine's."""

import importlib.metadata
import re
import sys
from pathlib import Path

import cohort
from support import ROOT, needs_backend, run

PACKAGE = Path(cohort.__file__).parent


def test_it_is_one_abi3_wheel_that_does_not_import_pytorch():
    distribution = importlib.metadata.distribution("cohort-distributed")
    assert "Tag: cp311-abi3-" in distribution.read_text("WHEEL")
    assert distribution.version == cohort.__version__
    run(
        [
            sys.executable,
            "-c",
            "import cohort, sys; assert not {'torch', 'numpy'} & set(sys.modules)",
        ]
    )


def test_it_loads_only_its_own_libraries_and_the_c_and_cxx_runtimes():
    needs_backend("gloo")
    files = ["_core.abi3.so", "bin/cohort", "lib/cohort_launch_stub", "lib/libcohort_shm.so"]
    listing = run(["ldd", *(PACKAGE / file for file in [*files, "lib/libcohort_gloo.so"])])
    outside = {
        name
        for name, path in re.findall(r"(\S+)\.so\S* => (\S+)", listing)
        if not path.startswith(str(PACKAGE))
    }
    assert "libc" in outside
    assert outside <= {"libc", "libm", "libdl", "librt", "libpthread", "libgcc_s", "libstdc++"}


def test_its_command_and_headers_work(tmp_path):
    checked = run(["cohort", "check", "shm", "-n", "2", "--only", "all_reduce"])
    assert "shm with 2 ranks: passed" in checked
    flags = run(["pkg-config", "--cflags", "--libs", PACKAGE / "lib/pkgconfig/cohort.pc"]).split()
    run(["cc", ROOT / "examples/c_api/hello.c", *flags, "-o", tmp_path / "hello"])
    assert run([tmp_path / "hello", "shm"]) == "the sum over 3 ranks is 6\n"
