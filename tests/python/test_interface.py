"""The package's public names and signatures, against tests/exports/python.txt.

To rewrite that list from the installed package:

    build/python/venv/bin/python tests/python/test_interface.py
"""

import difflib
import importlib.metadata
import inspect
import re
import sys
from pathlib import Path

import _cohort_autoload
import cohort
import cohort.torch

LIST = Path(__file__).resolve().parents[1] / "exports/python.txt"
SPECIAL_METHODS = ("__init__", "__enter__", "__exit__")
MADE_BY_COHORT = (cohort.Communicator, cohort.Work)


def signature(function):
    """The parameters' names, kinds and defaults. Annotations are free to change."""
    if hasattr(function, "__nb_signature__"):
        return re.search(r"\(.*\)", function.__nb_signature__[0][0])[0]
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def describe_class(name, cls):
    yield f"class {name}({', '.join(base.__name__ for base in cls.__bases__)})"
    members = {**inspect.get_annotations(cls), **vars(cls)}
    if cls in MADE_BY_COHORT:
        del members["__init__"]
    for member in sorted(members):
        if member in SPECIAL_METHODS or not member.startswith("_"):
            value = getattr(cls, member, None)
            yield f"{name}.{member}{signature(value) if callable(value) else ''}"


def describe_package():
    for module in (cohort, cohort.torch):
        for member in sorted(module.__all__):
            name, value = f"{module.__name__}.{member}", getattr(module, member)
            if inspect.isclass(value):
                yield from describe_class(name, value)
            else:
                yield name + (signature(value) if callable(value) else "")
    yield f"**options are {signature(cohort._arguments.timeout_and_stream)}"
    points = importlib.metadata.distribution("cohort-distributed").entry_points
    yield from sorted(f"entry point {point.name} in {point.group}" for point in points)


def test_the_names_and_signatures_match_the_list():
    listed = LIST.read_text().splitlines()
    changes = "\n".join(difflib.unified_diff(listed, list(describe_package()), lineterm=""))
    assert not changes, (
        f"{changes}\nA line with - breaks programs, unless the one with + only adds an optional "
        f"parameter. If a line with + is meant to be public for good, run:\n"
        f"{sys.executable} {__file__}"
    )


def test_the_variable_that_serves_gloo_keeps_its_name(monkeypatch):
    served = []
    monkeypatch.setattr(cohort.torch._registration, "serve_gloo", lambda: served.append(True))
    monkeypatch.setenv("COHORT_SERVE_GLOO", "1")
    _cohort_autoload.serve_gloo_if_asked()
    assert served


if __name__ == "__main__":
    LIST.write_text("".join(line + "\n" for line in describe_package()))
