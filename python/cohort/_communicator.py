"""The operations among a set of ranks, on arrays and on other objects."""

import numbers
import pickle
import sys
from collections.abc import Iterable
from typing import Any, TypeVar, Unpack, overload

from cohort import _core
from cohort._arguments import (
    AnyArray,
    Array,
    CallOptions,
    Op,
    Timeout,
    is_array,
    op_named,
    seconds,
    timeout_and_stream,
    view_of,
)
from cohort._core import Operation
from cohort._errors import Error
from cohort._work import Work

Value = TypeVar("Value")


class Communicator:
    """The world, or a group of its ranks. Roots and peers are ranks within it.

    An array is anything that has DLPack, a `memoryview`, a `bytearray` or an `array.array`. Calls
    use its own memory, so it must be contiguous in row-major order, and writable if it is written.
    A call returns the array that holds its result. Its `_async` form returns a `Work` for that.
    """

    def __init__(self, group: _core.Communicator | None) -> None:
        """Use `world` or `new_group`. None stands for the world of the moment."""
        self._group = group

    @property
    def _comm(self) -> _core.Communicator:
        return self._group or _core.world()

    def get_rank(self) -> int:
        return self._comm.get_rank()

    def get_world_size(self) -> int:
        return self._comm.get_world_size()

    def get_local_rank(self) -> int:
        return self._comm.get_local_rank()

    def get_nproc_per_node(self) -> int:
        return self._comm.get_nproc_per_node()

    def get_nnodes(self) -> int:
        return self._comm.get_nnodes()

    def get_node_rank(self) -> int:
        return self._comm.get_node_rank()

    def is_main_process(self) -> bool:
        return self._comm.get_rank() == 0

    def backend(self) -> str:
        return self._comm.backend()

    def to_world_rank(self, rank: int) -> int:
        return self._comm.to_world_rank(rank)

    def _call(
        self,
        operation: Operation,
        is_async: bool,
        options: CallOptions,
        data: object,
        out: object,
        op: str = "sum",
        root: int = 0,
    ) -> _core.Pending | None:
        is_only_read = operation == Operation.broadcast and self.get_rank() == root
        output = None if out is None else view_of(out, is_written=not is_only_read)
        source = (
            output if data is out else None if data is None else view_of(data, is_written=False)
        )
        timeout, stream = timeout_and_stream(**options)
        return self._comm.collective(
            operation, source, output, timeout, stream, is_async, op_named(op, source), root=root
        )

    def _start(
        self,
        operation: Operation,
        options: CallOptions,
        data: object,
        out: Value,
        op: str = "sum",
        root: int = 0,
    ) -> Work[Value]:
        return Work(self._call(operation, True, options, data, out, op, root), lambda _: out)

    def barrier(self, **options: Unpack[CallOptions]) -> None:
        """Returns once every rank has entered it."""
        self._call(Operation.barrier, False, options, None, None)

    def barrier_async(self, **options: Unpack[CallOptions]) -> Work[None]:
        return self._start(Operation.barrier, options, None, None)

    @overload
    def all_reduce(self, data: Array, op: Op = ..., **options: Unpack[CallOptions]) -> Array: ...
    @overload
    def all_reduce(self, data: float, op: Op = ..., **options: Unpack[CallOptions]) -> float: ...

    def all_reduce(self, data: Any, op: Op = "sum", **options: Unpack[CallOptions]) -> Any:
        """Reduces an array over all ranks in place, or returns the reduction of a number."""
        if is_array(data):
            self._call(Operation.all_reduce, False, options, data, data, op)
            return data
        cell = _cell_for(data, op_named(op))
        self._call(Operation.all_reduce, False, options, cell, cell, op)
        return cell[0]

    def all_reduce_async(
        self, data: Array, op: Op = "sum", **options: Unpack[CallOptions]
    ) -> Work[Array]:
        return self._start(Operation.all_reduce, options, _required(data), data, op)

    def broadcast(self, data: Value, root: int = 0, **options: Unpack[CallOptions]) -> Value:
        """Fills an array from the root's, or returns the root's value of any other type."""
        is_root = self.get_rank() == root
        if is_array(data):
            self._call(Operation.broadcast, False, options, data, data, root=root)
            return data
        own = pickle.dumps(data) if is_root else b""
        pickled = self._comm.broadcast_bytes(own, root, timeout_and_stream(**options)[0])
        return data if is_root else pickle.loads(pickled)

    def broadcast_async(
        self, data: Array, root: int = 0, **options: Unpack[CallOptions]
    ) -> Work[Array]:
        return self._start(Operation.broadcast, options, _required(data), data, root=root)

    def reduce(
        self, data: Array, op: Op = "sum", root: int = 0, **options: Unpack[CallOptions]
    ) -> Array:
        """Reduces into the root's array. The others are only read."""
        out = data if self.get_rank() == root else None
        self._call(Operation.reduce, False, options, _required(data), out, op, root)
        return data

    def reduce_async(
        self, data: Array, op: Op = "sum", root: int = 0, **options: Unpack[CallOptions]
    ) -> Work[Array]:
        out = data if self.get_rank() == root else None
        pending = self._call(Operation.reduce, True, options, _required(data), out, op, root)
        return Work(pending, lambda _: data)

    @overload
    def all_gather(self, data: AnyArray, out: Array, **options: Unpack[CallOptions]) -> Array: ...
    @overload
    def all_gather(self, data: Array, **options: Unpack[CallOptions]) -> Array: ...  # type: ignore[overload-overlap]
    @overload
    def all_gather(self, data: Value, **options: Unpack[CallOptions]) -> list[Value]: ...

    def all_gather(self, data: Any, out: Any = None, **options: Unpack[CallOptions]) -> Any:
        """Joins the ranks' arrays along their first axis, or lists values of any other type."""
        if out is None and not is_array(data):
            timeout = timeout_and_stream(**options)[0]
            return list(map(pickle.loads, self._comm.all_gather_bytes(pickle.dumps(data), timeout)))
        out = _resized(data, self.get_world_size(), 1) if out is None else out
        self._call(Operation.all_gather, False, options, data, out)
        return out

    def all_gather_async(
        self, data: Array, out: Array | None = None, **options: Unpack[CallOptions]
    ) -> Work[Array]:
        whole: Array = _resized(data, self.get_world_size(), 1) if out is None else out
        return self._start(Operation.all_gather, options, data, whole)

    def _output_of_gather(self, data: Array, out: Array | None, root: int) -> Array | None:
        if self.get_rank() != root:
            return None
        return _resized(data, self.get_world_size(), 1) if out is None else out

    def gather(
        self, data: Array, out: Array | None = None, root: int = 0, **options: Unpack[CallOptions]
    ) -> Array | None:
        """As `all_gather` of arrays, but only the root gets the result."""
        out = self._output_of_gather(data, out, root)
        self._call(Operation.gather, False, options, _required(data), out, root=root)
        return out

    def gather_async(
        self, data: Array, out: Array | None = None, root: int = 0, **options: Unpack[CallOptions]
    ) -> Work[Array | None]:
        out = self._output_of_gather(data, out, root)
        return self._start(Operation.gather, options, _required(data), out, root=root)

    def scatter(
        self, data: "AnyArray | None", out: Array, root: int = 0, **options: Unpack[CallOptions]
    ) -> Array:
        """Copies block r of the root's `data` to rank r's `out`. Other ranks may pass None."""
        self._call(Operation.scatter, False, options, data, _required(out), root=root)
        return out

    def scatter_async(
        self, data: "AnyArray | None", out: Array, root: int = 0, **options: Unpack[CallOptions]
    ) -> Work[Array]:
        return self._start(Operation.scatter, options, data, _required(out), root=root)

    def reduce_scatter(
        self, data: Array, out: Array | None = None, op: Op = "sum", **options: Unpack[CallOptions]
    ) -> Array:
        """Reduces over all ranks, and gives rank r block r of the result's first axis."""
        block: Array = _resized(data, 1, self.get_world_size()) if out is None else out
        self._call(Operation.reduce_scatter, False, options, data, block, op)
        return block

    def reduce_scatter_async(
        self, data: Array, out: Array | None = None, op: Op = "sum", **options: Unpack[CallOptions]
    ) -> Work[Array]:
        block: Array = _resized(data, 1, self.get_world_size()) if out is None else out
        return self._start(Operation.reduce_scatter, options, data, block, op)

    def all_to_all(
        self, data: Array, out: Array | None = None, **options: Unpack[CallOptions]
    ) -> Array:
        """Sends block r of `data` to rank r, and fills block r of the result from rank r."""
        size = self.get_world_size()
        received: Array = _resized(data, size, size) if out is None else out
        self._call(Operation.all_to_all, False, options, data, received)
        return received

    def all_to_all_async(
        self, data: Array, out: Array | None = None, **options: Unpack[CallOptions]
    ) -> Work[Array]:
        size = self.get_world_size()
        received: Array = _resized(data, size, size) if out is None else out
        return self._start(Operation.all_to_all, options, data, received)

    def send(
        self, data: AnyArray, destination: int, tag: int = 0, **options: Unpack[CallOptions]
    ) -> None:
        """Not collective. It may block until the destination receives."""
        self.send_async(data, destination, tag, **options).wait()

    def send_async(
        self, data: AnyArray, destination: int, tag: int = 0, **options: Unpack[CallOptions]
    ) -> Work[None]:
        view = view_of(data, is_written=False)
        timeout, stream = timeout_and_stream(**options)
        pending = self._comm.start_transfer(True, view, destination, tag, timeout, stream)
        return Work(pending, lambda _: None)

    def recv(
        self, out: AnyArray, source: int | None = None, tag: int = 0, **options: Unpack[CallOptions]
    ) -> int:
        """Not collective. Takes a message with the tag from a rank or any; returns the sender."""
        return self.recv_async(out, source, tag, **options).wait()

    def recv_async(
        self, out: AnyArray, source: int | None = None, tag: int = 0, **options: Unpack[CallOptions]
    ) -> Work[int]:
        if source is not None and source < 0:
            raise Error(f"the source is rank {source}; pass None to receive from any rank")
        view = view_of(out, is_written=True)
        timeout, stream = timeout_and_stream(**options)
        peer = -1 if source is None else source
        pending = self._comm.start_transfer(False, view, peer, tag, timeout, stream)
        return Work(pending, lambda ended: ended.sender)

    def new_group(self, ranks: Iterable[int], *, timeout: Timeout = None) -> "Communicator | None":
        """A group of the listed ranks, in that order. Every rank calls it; the others get None."""
        group = self._comm.new_group(list(ranks), seconds(timeout))
        return None if group is None else Communicator(group)

    def new_group_among(self, ranks: Iterable[int], *, timeout: Timeout = None) -> "Communicator":
        """The same, but only the listed ranks call it."""
        return Communicator(self._comm.new_group_among(list(ranks), seconds(timeout)))

    def split(self, color: int, key: int = 0, *, timeout: Timeout = None) -> "Communicator | None":
        """A group of the ranks with this colour, ordered by key. A negative colour gives None."""
        group = self._comm.split(color, key, seconds(timeout))
        return None if group is None else Communicator(group)


def _required(data: Value) -> Value:
    if data is None:
        raise Error("this call needs an array, and got None")
    return data


def _cell_for(number: Any, op: _core.Op) -> Any:
    """Memory that holds a number, as a bool, an int64 or a float64."""
    if getattr(number, "shape", None) == ():  # One of NumPy's scalars.
        number = number.item()
    if not isinstance(number, numbers.Real):
        raise Error(f"all_reduce takes an array or a real number, not {type(number).__name__}")
    is_whole = isinstance(number, numbers.Integral) and op != _core.Op.avg
    if is_whole and not -(2**63) <= int(number) < 2**63:  # type: ignore[call-overload]
        raise Error(f"all_reduce takes integers of 64 bits, and {number} has more")
    cell: Any = memoryview(bytearray(8)).cast("q" if is_whole else "d")
    cell[0] = number if is_whole else float(number)
    return cell


def _resized(like: Any, times: int, parts: int) -> Any:
    """A new array of the same kind, whose first axis is `times / parts` as long."""
    numpy = sys.modules.get("numpy")
    is_numpy = numpy is not None and isinstance(like, numpy.ndarray)
    if not is_numpy and not hasattr(like, "new_empty"):
        raise Error(
            "cohort makes results only for NumPy's arrays and PyTorch's tensors; pass `out` for "
            + type(like).__name__
        )
    rows, *rest = like.shape or (1,)
    if rows % parts != 0:
        raise Error(f"the array's first axis has {rows} entries, which {parts} ranks cannot share")
    shape = (rows // parts * times, *rest)
    return numpy.empty(shape, like.dtype) if numpy and is_numpy else like.new_empty(shape)
