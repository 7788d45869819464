"""Turns what users pass to a call into what the compiled module takes."""

import array
from datetime import timedelta
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, TypeVar

from cohort import _core
from cohort._errors import Error


class _SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...


AnyArray: TypeAlias = "_SupportsDLPack | memoryview | bytearray | array.array[Any]"
Array = TypeVar("Array", bound=AnyArray)
Op = Literal["sum", "avg", "product", "min", "max", "bit_and", "bit_or", "bit_xor"]
Timeout = float | timedelta | None


class CallOptions(TypedDict, total=False):
    """The keywords that every call takes."""

    timeout: Timeout
    """In seconds, in place of the scope's."""
    stream: int
    """The handle of the stream that orders a call on a device's arrays."""


def seconds(timeout: Timeout) -> float | None:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout


def timeout_and_stream(*, timeout: Timeout = None, stream: int = 0) -> tuple[float | None, int]:
    return seconds(timeout), stream


def is_array(value: object) -> bool:
    return hasattr(type(value), "__dlpack__") or isinstance(
        value, memoryview | bytearray | array.array
    )


def view_of(data: object, *, is_written: bool) -> _core.View:
    # PyTorch keeps these two as flags beside the elements, and DLPack would lose them.
    if hasattr(data, "is_conj") and (data.is_conj() or data.is_neg()):  # type: ignore[attr-defined]
        raise Error("the tensor is a conjugated or negated view; pass a copy")
    return _core.view_of_array(data, is_written)


_OPS = {op.name: op for op in _core.Op}


def op_named(name: str, view: _core.View | None = None) -> _core.Op:
    op = _OPS.get(str(name).lower())
    if op is None:
        raise Error(f"the operator is {name!r}, but must be one of {', '.join(_OPS)}")
    if view is not None and view.is_complex and op not in (_core.Op.sum, _core.Op.avg):
        raise Error(f"cannot take the {op.name} of complex numbers")
    return op
