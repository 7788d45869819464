"""The operations of torch.distributed, on a communicator of cohort's."""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch

from cohort import _core, _errors
from cohort._core import Op, Operation
from cohort._errors import Error
from cohort.torch import _profiling, _sparse
from cohort.torch._backend_base import BackendBase
from cohort.torch._tensors import Operands, counts_of, reduction, require_shape, units_of
from cohort.torch._work import EndedWork, Work

_Tensors = list[torch.Tensor]


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise Error(f"a call takes one tensor or list for each process, not {len(items)}")
    return items[0]


class Backend(BackendBase):
    """Each `run_X` becomes the method `X` that PyTorch's dispatcher calls; see `_serve`."""

    def _one_for_each_rank(self, tensors: _Tensors) -> _Tensors:
        if len(tensors) != self._size:
            raise Error(
                f"the list has {len(tensors)} tensors, but the group has {self._size} ranks"
            )
        return tensors

    def _alike_for_each_rank(self, tensors: _Tensors, own: torch.Tensor) -> _Tensors:
        for tensor in self._one_for_each_rank(tensors):
            require_shape(tensor, own)
        return tensors

    # The collectives.

    def run_barrier(self, options: Any) -> EndedWork:
        return self._collective(Operation.barrier, options, Operands(), None, None, [])

    def monitored_barrier(self, options: Any, wait_all_ranks: bool = False) -> None:
        """Every call of cohort's is monitored, so this adds the words that programs look for."""
        seconds = max(options.timeout.total_seconds(), 0.001)
        timeout = self.seconds if options.timeout < timedelta(0) else seconds
        if wait_all_ranks:
            self._roll_call.attend()
        try:
            self._comm.collective(Operation.barrier, None, None, timeout, 0, False)
        except (_errors.TimeoutError, _errors.PeerError) as error:
            if error.rank is None:
                raise
            who = f"Rank {error.rank}"
            if wait_all_ranks and isinstance(error, _errors.TimeoutError):
                absent = [self._comm.to_world_rank(rank) for rank in self._roll_call.absent_ranks()]
                who = "Ranks " + ", ".join(map(str, absent or [error.rank]))
            cause = str(error).removeprefix("cohort: ")
            raise type(error)(
                f"{who} failed to pass monitoredBarrier: {cause}", error.rank
            ) from None

    def run_allreduce(self, tensors: _Tensors, options: Any) -> EndedWork:
        tensor = _only(tensors)
        if tensor.is_sparse:
            return self.run_allreduce_sparse(tensors, options)
        operands = Operands()
        data = operands.update(tensor)
        how = reduction(options.reduceOp, tensor)
        return self._collective(Operation.all_reduce, options, operands, data, data, tensors, *how)

    def run_allreduce_sparse(self, tensors: _Tensors, options: Any) -> EndedWork:
        tensor = _only(tensors)
        if reduction(options.reduceOp, tensor) != (Op.sum, 1):
            raise Error("sparse tensors can only be summed")

        def gather(part: torch.Tensor, lengths: list[int]) -> torch.Tensor:
            whole = part.new_empty((sum(lengths), *part.shape[1:]))
            row = math.prod(part.shape[1:]) * units_of(part)
            operands = Operands()
            self._comm.collective(
                Operation.all_gather_v,
                operands.read(part),
                operands.write(whole),
                *self._manner(options, operands)[:2],
                is_async=False,
                output_counts=[length * row for length in lengths],
            )
            return whole

        with torch.no_grad():
            tensor.copy_(_sparse.sum_over_ranks(tensor, self._size, gather))
        return EndedWork(tensors)

    def run_allreduce_coalesced(self, tensors: _Tensors, options: Any) -> EndedWork:
        operands = Operands()
        views: dict[torch.dtype, list[_core.View]] = {}
        for tensor in tensors:
            how = reduction(options.reduceOp, tensor)
            views.setdefault(tensor.dtype, []).append(operands.update(tensor))
        manner = self._manner(options, operands)
        calls = [self._comm.all_reduce_list(alike, *manner, *how) for alike in views.values()]
        return self._work(calls, operands, tensors)

    def run_broadcast(self, tensors: _Tensors, options: Any) -> EndedWork:
        operands, root = Operands(), options.rootRank
        data = (operands.read if root == self._rank else operands.write)(_only(tensors))
        return self._collective(
            Operation.broadcast, options, operands, data, data, tensors, root=root
        )

    def run_reduce(self, tensors: _Tensors, options: Any) -> EndedWork:
        tensor, operands, root = _only(tensors), Operands(), options.rootRank
        data = (operands.update if root == self._rank else operands.read)(tensor)
        how = reduction(options.reduceOp, tensor)
        return self._collective(
            Operation.reduce, options, operands, data, data, tensors, *how, root
        )

    def run_allgather(self, outputs: list[_Tensors], inputs: _Tensors, options: Any) -> EndedWork:
        return self.run_allgather_coalesced([[each] for each in _only(outputs)], inputs, options)

    def run_allgather_coalesced(
        self, outputs: list[_Tensors], inputs: _Tensors, options: Any
    ) -> EndedWork:
        self._one_for_each_rank([tensors[0] for tensors in outputs])
        for output, input in zip(outputs[self._rank], inputs, strict=True):
            require_shape(output, input)
        results = [tensor for tensors in outputs for tensor in tensors]
        counts = [sum(counts_of(tensors)) for tensors in outputs]
        operands, like = Operands(), inputs[0]
        source = operands.read(like) if len(inputs) == 1 else operands.read_joined(inputs, like)
        target = operands.write_split(results, like)
        operation = Operation.all_gather if len(set(counts)) == 1 else Operation.all_gather_v
        return self._collective(
            operation, options, operands, source, target, results, output_counts=counts
        )

    def run_all_gather_single(
        self, output: torch.Tensor, input: torch.Tensor, options: Any
    ) -> EndedWork:
        return self.run_all_gather_single_coalesced([output], [input], options)

    def run_all_gather_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, options: Any
    ) -> EndedWork:
        return self._in_pairs(Operation.all_gather, outputs, inputs, options)

    def run_reduce_scatter_single(
        self, output: torch.Tensor, input: torch.Tensor, options: Any
    ) -> EndedWork:
        return self.run_reduce_scatter_single_coalesced([output], [input], options)

    def run_reduce_scatter_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, options: Any
    ) -> EndedWork:
        return self._in_pairs(Operation.reduce_scatter, outputs, inputs, options)

    def _in_pairs(
        self, operation: Operation, outputs: _Tensors, inputs: _Tensors, options: Any
    ) -> EndedWork:
        operands = Operands()
        reduces = operation == Operation.reduce_scatter
        pairs = [
            (
                operands.read_beside(input, output, self._rank * min(input.nbytes, output.nbytes)),
                operands.write(output),
                reduction(options.reduceOp, input) if reduces else (Op.sum, 1.0),
            )
            for output, input in zip(outputs, inputs, strict=True)
        ]
        manner = self._manner(options, operands)
        calls = [
            self._comm.collective(operation, source, target, *manner, *how)
            for source, target, how in pairs
        ]
        return self._work(calls, operands, outputs)

    def run_reduce_scatter(
        self, outputs: _Tensors, inputs: list[_Tensors], options: Any
    ) -> EndedWork:
        output, blocks = _only(outputs), self._one_for_each_rank(_only(inputs))
        operands, counts = Operands(), counts_of(blocks)
        source, target = operands.read_joined(blocks, output), operands.write(output)
        is_even = len(set(counts)) == 1
        operation = Operation.reduce_scatter if is_even else Operation.reduce_scatter_v
        how = reduction(options.reduceOp, output)
        return self._collective(
            operation, options, operands, source, target, outputs, *how, input_counts=counts
        )

    def run_gather(self, outputs: list[_Tensors], inputs: _Tensors, options: Any) -> EndedWork:
        own, operands, root = _only(inputs), Operands(), options.rootRank
        results = self._alike_for_each_rank(_only(outputs), own) if root == self._rank else []
        target = operands.write_split(results, own) if results else None
        return self._collective(
            Operation.gather, options, operands, operands.read(own), target, results, root=root
        )

    def run_scatter(self, outputs: _Tensors, inputs: list[_Tensors], options: Any) -> EndedWork:
        own, operands, root = _only(outputs), Operands(), options.rootRank
        blocks = self._alike_for_each_rank(_only(inputs), own) if root == self._rank else []
        source = operands.read_joined(blocks, own) if blocks else None
        return self._collective(
            Operation.scatter, options, operands, source, operands.write(own), outputs, root=root
        )

    def run_all_to_all_single(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_rows: list[int],
        input_rows: list[int],
        options: Any,
    ) -> EndedWork:
        operands = Operands()
        source = operands.read_beside(input, output, None)
        return self._collective(
            Operation.all_to_all_v if output_rows or input_rows else Operation.all_to_all,
            options,
            operands,
            source,
            operands.write(output),
            [output],
            input_counts=self._counts_for_rows(input, input_rows),
            output_counts=self._counts_for_rows(output, output_rows),
        )

    def _counts_for_rows(self, tensor: torch.Tensor, rows: list[int]) -> list[int]:
        length = tensor.shape[0] if tensor.dim() != 0 else 1
        shares = rows or [length // self._size] * self._size
        if sum(shares) != length or min(shares) < 0:
            how = f"into {rows}" if rows else f"evenly among {self._size} ranks"
            raise Error(f"a tensor of {length} rows cannot be split {how}")
        return [share * math.prod(tensor.shape[1:]) * units_of(tensor) for share in shares]

    def run_alltoall(self, outputs: _Tensors, inputs: _Tensors, options: Any) -> EndedWork:
        operands, like = Operands(), self._one_for_each_rank(inputs)[0]
        return self._collective(
            Operation.all_to_all_v,
            options,
            operands,
            operands.read_joined(inputs, like),
            operands.write_split(self._one_for_each_rank(outputs), like),
            outputs,
            input_counts=counts_of(inputs),
            output_counts=counts_of(outputs),
        )

    # Sending and receiving.

    def run_send(self, tensors: _Tensors, destination: int, tag: int) -> EndedWork:
        return self._transfer(True, tensors, destination, tag)

    def run_recv(self, tensors: _Tensors, source: int, tag: int) -> EndedWork:
        return self._transfer(False, tensors, source, tag)

    def run_recv_anysource(self, tensors: _Tensors, tag: int) -> EndedWork:
        return self._transfer(False, tensors, -1, tag)

    def _transfer(self, sends: bool, tensors: _Tensors, peer: int, tag: int) -> EndedWork:
        tensor = _only(tensors)
        batch = self._thread.coalesced if tensor.is_cuda else None
        operands = Operands() if batch is None else batch.operands
        view = operands.read(tensor) if sends else operands.write(tensor)
        if batch is not None:
            batch.transfers.append((sends, view, peer))
            return EndedWork(tensors)
        # On a GPU, messages match in their order and tags are ignored, as in PyTorch's own backend.
        tag = tag if operands.gpu is None else 0
        call = self._comm.start_transfer(sends, view, peer, tag, self.seconds, operands.stream())
        return self._started(Work((call,), operands, tensors))


def _serve(name: str) -> None:
    run = getattr(Backend, "run_" + name)

    def method(self: Backend, *args: Any) -> EndedWork:
        if torch.autograd._profiler_enabled():
            work = _profiling.record(self.served_name, name, args, lambda: run(self, *args))
        else:
            work = run(self, *args)
        self._thread.latest = work
        return work

    setattr(Backend, name, method)


for _name in [name for name in vars(Backend) if name.startswith("run_")]:
    _serve(_name.removeprefix("run_"))
