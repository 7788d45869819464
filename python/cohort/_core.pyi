"""The compiled module, from python/binding. Nothing in it is for applications."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, Protocol

class DataType(enum.Enum):
    byte = 0
    bool = 1
    int8 = 2
    uint8 = 3
    int16 = 4
    uint16 = 5
    int32 = 6
    uint32 = 7
    int64 = 8
    uint64 = 9
    float16 = 10
    bfloat16 = 11
    float32 = 12
    float64 = 13

class Op(enum.Enum):
    sum = 0
    avg = 1
    product = 2
    min = 3
    max = 4
    bit_and = 5
    bit_or = 6
    bit_xor = 7

class Operation(enum.Enum):
    barrier = 0
    all_reduce = 1
    all_gather = 2
    broadcast = 3
    reduce = 4
    gather = 5
    scatter = 6
    reduce_scatter = 7
    all_to_all = 8
    all_gather_v = 9
    reduce_scatter_v = 12
    all_to_all_v = 13

class View:
    """Contiguous memory, which it keeps alive. A complex element counts as two real ones."""

    @property
    def is_complex(self) -> bool: ...

def view_of_array(array: object, is_written: bool, /) -> View: ...
def view_of_address(owner: object, address: int, size: int, type: DataType, gpu: int, /) -> View:
    """`size` is in bytes, and `gpu` is -1 for host memory."""

class Pending:
    """An async call. Any thread may use it, and dropping it leaves the call running."""

    def wait(self) -> None: ...
    def done(self) -> bool: ...
    def order_stream(self, stream: int, /) -> None: ...
    def announce_end(self, key: int, /) -> None:
        """Has `take_completed` list the key once the call has ended."""
    @property
    def sender(self) -> int: ...

def announce_ends_to(eventfd: int, /) -> None: ...
def announce(key: int, /) -> None: ...
def take_completed() -> list[int]: ...

class Communicator:
    """A call returns a `Pending` if it is async, and otherwise None."""

    def get_rank(self) -> int: ...
    def get_world_size(self) -> int: ...
    def get_local_rank(self) -> int: ...
    def get_nproc_per_node(self) -> int: ...
    def get_nnodes(self) -> int: ...
    def get_node_rank(self) -> int: ...
    def backend(self) -> str: ...
    def to_world_rank(self, rank: int, /) -> int: ...
    def set_name(self, name: str, /) -> None: ...
    def collective(
        self,
        operation: Operation,
        input: View | None,
        output: View | None,
        timeout: float | None,
        stream: int,
        is_async: bool,
        op: Op = ...,
        scale: float = ...,
        root: int = ...,
        input_counts: Sequence[int] = ...,
        output_counts: Sequence[int] = ...,
    ) -> Pending | None: ...
    def all_reduce_list(
        self,
        views: list[View],
        timeout: float | None,
        stream: int,
        is_async: bool,
        op: Op,
        scale: float,
        /,
    ) -> Pending | None: ...
    def start_transfer(
        self, sends: bool, view: View, peer: int, tag: int, timeout: float | None, stream: int, /
    ) -> Pending:
        """The peer -1 is any source."""
    def start_transfers(
        self, transfers: list[tuple[bool, View, int]], timeout: float | None, stream: int, /
    ) -> Pending:
        """One batch, without tags. Each entry says whether it sends, and names its peer."""
    def all_gather_bytes(self, own: bytes, timeout: float | None, /) -> list[bytes]: ...
    def broadcast_bytes(self, own: bytes, root: int, timeout: float | None, /) -> bytes: ...
    def new_group(self, ranks: Sequence[int], timeout: float | None, /) -> Communicator | None: ...
    def new_group_among(self, ranks: Sequence[int], timeout: float | None, /) -> Communicator: ...
    def split(self, color: int, key: int, timeout: float | None, /) -> Communicator | None: ...

class QuickAllReduce:
    def __init__(
        self, types: dict[Any, DataType], ops: dict[int, Op], sum: object, strided: object, /
    ) -> None:
        """`types` is by PyTorch's dtypes, and `ops` by the values of its operators."""
    def attempt(
        self, comm: Communicator, tensor: object, options: object, timeout: float | None, /
    ) -> bool:
        """Makes the call if it blocks, and its tensor is on the CPU and needs no copy."""

class _Store(Protocol):
    def set(self, key: str, value: str, /) -> None: ...
    def check(self, keys: list[str], /) -> bool: ...
    def get(self, key: str, /) -> bytes: ...

class Scope:
    """C++'s `Parallel`. Unless it is closed, it lasts until the process exits."""

    def __init__(
        self,
        backend: str,
        settings: dict[str, str],
        store: _Store = ...,
        rank: int = ...,
        size: int = ...,
        /,
    ) -> None: ...
    @property
    def spawns(self) -> bool: ...
    def run(self, body: Callable[[int], bytes], /) -> list[bytes]: ...
    def run_fresh(self, command: list[bytes], task: bytes, /) -> list[bytes]:
        """Each worker runs the command, which must call `run_if_worker`."""
    def close(self) -> None: ...

class Elastic:
    def __init__(self, first_step: int, /) -> None: ...
    def track_array(self, name: str, view: View, /) -> None: ...
    def track_object(
        self, name: str, kind: str, save: Callable[[], bytes], load: Callable[[bytes], object], /
    ) -> None: ...
    def run(self, body: Callable[[], object], stream: int, /) -> None: ...
    def commit(self, apply: Callable[[], object], /) -> None: ...
    def step(self) -> int: ...

def world() -> Communicator: ...
def is_initialized() -> bool: ...
def generation() -> int: ...
def version() -> str: ...
def available_backends() -> list[str]: ...
def abort_job(reason: bytes, /) -> None: ...
def run_if_worker() -> None: ...
def environment() -> dict[bytes, bytes]: ...
def skip_frames_in(prefix: bytes, remoteness: int, /) -> None:
    """Errors name the innermost of the least remote lines. A path with no such prefix has 0."""

# include/cohort/detail/embedding.hpp describes these.
def launched_as() -> tuple[int, int] | None: ...
def node_address() -> str: ...
def has_call_in_progress() -> bool: ...
def set_passive_threads(ids: list[int], /) -> None: ...

# For _watcher.py.
def report_to_watcher(pipe: int, main_thread_ident: int, /) -> None:
    """The pipe gets b"i" for each Ctrl-C, and b"x" before libcohort ends the process."""

def unanswered_interrupts() -> int: ...
def is_main_thread_waiting() -> bool: ...
def note_stacks_printed() -> None: ...
