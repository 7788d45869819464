"""CUDA tensors on the backend "cohort", with no GPU and no CUDA build of PyTorch.

The memory, the streams and NCCL are those of tests/cuda_standin, where the host faults if it
touches device memory and a stream runs only what is waited for. The few parts of torch.cuda that
the backend uses are replaced here by ones on that runtime.
"""

import contextlib
import ctypes
import sys

import torch
import torch.distributed as dist

import cohort
from cohort.torch import _process_group

runtime = ctypes.CDLL(sys.argv[1])
Handle = ctypes.c_void_p


def cuda(name, *arguments):
    assert getattr(runtime, "cuda" + name)(*arguments) == 0, name


def made(name, *arguments):
    cuda(name, ctypes.byref(handle := Handle()), *arguments)
    return handle


class Stream:
    def __init__(self, device=None):
        self.handle = made("StreamCreateWithFlags", 1)
        self.cuda_stream = self.handle.value

    def record_event(self):
        event = made("EventCreateWithFlags", 2)
        cuda("EventRecord", event, self.handle)
        return event

    def wait_event(self, event):
        cuda("StreamWaitEvent", self.handle, event, 0)


class OnGpu(torch.Tensor):
    """Its own memory is pinned, and serves only to fill and read that on the device."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cpu, is_cuda = False, True
    device = property(lambda _: torch.device("cuda", rank))

    @classmethod
    def of(cls, values):
        tensor = torch.tensor(values, dtype=torch.float32).as_subclass(cls)
        tensor.size_in_c = ctypes.c_size_t(tensor.nbytes)
        tensor.memory = made("Malloc", tensor.size_in_c)
        tensor.pinned = made("MallocHost", tensor.size_in_c)
        ctypes.memmove(tensor.pinned, torch.Tensor.data_ptr(tensor), tensor.nbytes)
        cuda("MemcpyAsync", tensor.memory, tensor.pinned, tensor.size_in_c, 1, current.handle)
        return tensor

    def data_ptr(self):
        return self.memory.value

    def read(self):
        cuda("MemcpyAsync", self.pinned, self.memory, self.size_in_c, 2, current.handle)
        cuda("StreamSynchronize", current.handle)
        return list((ctypes.c_float * self.numel()).from_address(self.pinned.value))


dist.init_process_group("cohort")
rank = dist.get_rank()
assert cohort.backend() == "nccl"
current = Stream()
torch.cuda.Stream = Stream
torch.cuda.get_device_capability = lambda device: (9, 0)
torch.cuda.current_stream = lambda device=None: current
torch.cuda.stream = lambda stream: contextlib.nullcontext()
_process_group._PLAIN_TYPES += (OnGpu,)

dist.all_reduce(data := OnGpu.of([rank + 1, 10]))
assert data.read() == [3, 20]
work = dist.all_gather_single(everyone := OnGpu.of([0, 0]), OnGpu.of([rank + 5]), async_op=True)
work.wait()
assert everyone.read() == [5, 6]
while not work.is_completed():
    pass
dist.reduce_scatter_single(share := OnGpu.of([0]), OnGpu.of([rank, 4]), dist.ReduceOp.AVG)
assert share.read() == [[0.5], [4]][rank]

# Both ranks send first, which only one batch can complete.
sent, received = OnGpu.of([rank] * 400_000), OnGpu.of([9] * 400_000)
ring = [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
for work in dist.batch_isend_irecv(ring):
    work.wait()
assert set(received.read()) == {1 - rank}

pair = dist.new_group([0, 1])
dist.broadcast(told := OnGpu.of([rank]), 1, pair)
dist.all_gather_object(names := [None, None], str(rank), pair)
assert (told.read(), names) == ([1], ["0", "1"])
dist.destroy_process_group()
print(f"rank {rank} has passed")
