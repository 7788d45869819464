"""Gives cohort the memory of PyTorch's tensors, through copies where it cannot take it as it is."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from cohort import _core
from cohort._core import DataType, Op
from cohort._errors import Error

# Each dtype's elements as cohort's, and how many of those make one. Any other is moved as bytes.
_ELEMENTS: dict[torch.dtype, tuple[DataType, int]] = {
    **{getattr(torch, each.name): (each, 1) for each in DataType if each != DataType.byte},
    torch.complex32: (DataType.float16, 2),
    torch.complex64: (DataType.float32, 2),
    torch.complex128: (DataType.float64, 2),
}
_BYTES = (DataType.byte, 0)

_REAL_TYPES = {dtype: element for dtype, (element, parts) in _ELEMENTS.items() if parts == 1}

# By the value of PyTorch's operator, which is quicker to look up.
_OPS = {
    getattr(dist.ReduceOp, name).value: op
    for name, op in (
        ("SUM", Op.sum),
        ("AVG", Op.avg),
        ("PRODUCT", Op.product),
        ("MIN", Op.min),
        ("MAX", Op.max),
        ("BAND", Op.bit_and),
        ("BOR", Op.bit_or),
        ("BXOR", Op.bit_xor),
    )
}


quick_all_reduce = _core.QuickAllReduce(_REAL_TYPES, _OPS, dist.ReduceOp.SUM, torch.strided).attempt


def reduction(op: dist.ReduceOp, tensor: torch.Tensor) -> tuple[Op, float]:
    """cohort's operator, and the factor for each rank's elements."""
    own, factor = _OPS.get(op.op.value), 1.0
    if own is None:  # PREMUL_SUM is the only other one.
        own, factor = Op.sum, float(op.__getstate__()[1])
    parts = _ELEMENTS.get(tensor.dtype, _BYTES)[1]
    if parts != 1 and (parts == 0 or own not in (Op.sum, Op.avg)):
        raise Error(f"cannot take the {own.name} of {tensor.dtype}")
    return own, factor


def units_of(tensor: torch.Tensor) -> int:
    """How many of cohort's elements make one of the tensor's."""
    return _ELEMENTS.get(tensor.dtype, _BYTES)[1] or tensor.element_size()


def counts_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [tensor.numel() * units_of(tensor) for tensor in tensors]


def _require_strided(tensor: torch.Tensor) -> None:
    if tensor.layout is not torch.strided:
        raise Error(f"only all_reduce takes sparse tensors, and none takes {tensor.layout}")


def _is_usable(tensor: torch.Tensor) -> bool:
    _require_strided(tensor)
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _require_alike(tensor: torch.Tensor, like: torch.Tensor) -> None:
    if tensor.dtype != like.dtype or tensor.device != like.device:
        raise Error(
            f"the tensors of one call must be alike, but one is {tensor.dtype} on "
            f"{tensor.device} and another {like.dtype} on {like.device}"
        )


def require_shape(tensor: torch.Tensor, like: torch.Tensor) -> None:
    """Axes of length 1 do not matter."""
    if tensor.shape != like.shape and tensor.squeeze().shape != like.squeeze().shape:
        raise Error(
            f"a tensor of the list has the shape {list(tensor.shape)}, but this rank's has "
            f"{list(like.shape)}"
        )


def _copy(source: torch.Tensor, target: torch.Tensor) -> None:
    # The elements of an expanded axis are one.
    for axis, stride in enumerate(target.stride()):
        if stride == 0 and target.shape[axis] > 1:
            source, target = source.narrow(axis, 0, 1), target.narrow(axis, 0, 1)
    # A backend writes behind autograd's back, also to the tensors of inference mode.
    with torch.inference_mode():
        target.data.copy_(source)


class Operands:
    """The tensors of one call."""

    __slots__ = ("copies", "gpu")

    def __init__(self) -> None:
        self.copies: list[tuple[torch.Tensor, torch.Tensor]] = []  # To make when it has ended.
        self.gpu: torch.device | None = None

    def stream(self) -> int:
        return 0 if self.gpu is None else torch.cuda.current_stream(self.gpu).cuda_stream

    def _view(self, tensor: torch.Tensor) -> _core.View:
        index = -1
        if not tensor.is_cpu:
            if not tensor.is_cuda:
                raise Error(f"tensors must be on the CPU or a CUDA device, not on {tensor.device}")
            self.gpu = tensor.device
            index = tensor.device.index
        element = _ELEMENTS.get(tensor.dtype, _BYTES)[0]
        # The storage lives on even if the program gives the tensor other data meanwhile.
        owner = tensor.untyped_storage()
        return _core.view_of_address(owner, tensor.data_ptr(), tensor.nbytes, element, index)

    def read(self, tensor: torch.Tensor) -> _core.View:
        return self._view(tensor) if _is_usable(tensor) else self.read_joined([tensor], tensor)

    def read_beside(
        self, tensor: torch.Tensor, output: torch.Tensor, gap: int | None
    ) -> _core.View:
        """For a call that writes `output`, and works in place only `gap` bytes into the larger."""
        _require_alike(tensor, output)
        if _is_usable(tensor) and _is_usable(output):
            larger, smaller = sorted((tensor, output), key=lambda each: -each.nbytes)
            distance = smaller.data_ptr() - larger.data_ptr()
            if distance != gap and -smaller.nbytes < distance < larger.nbytes:
                return self.read_joined([tensor], tensor)
        return self.read(tensor)

    def write(self, tensor: torch.Tensor) -> _core.View:
        return self._view(tensor) if _is_usable(tensor) else self.write_split([tensor], tensor)

    def update(self, tensor: torch.Tensor) -> _core.View:
        if _is_usable(tensor):
            return self._view(tensor)
        view = self.write_split([tensor], tensor)
        _copy(tensor, self.copies[-1][0])
        return view

    def read_joined(self, tensors: Sequence[torch.Tensor], like: torch.Tensor) -> _core.View:
        """The elements of all of them, one after another."""
        whole, parts = _joined(tensors, like)
        for tensor, part in zip(tensors, parts, strict=True):
            _copy(tensor, part)
        return self._view(whole)

    def write_split(self, tensors: Sequence[torch.Tensor], like: torch.Tensor) -> _core.View:
        whole, parts = _joined(tensors, like)
        self.copies += zip(parts, tensors, strict=True)
        return self._view(whole)

    def copy_results(self) -> None:
        copies, self.copies = self.copies, []
        for source, target in copies:
            _copy(source, target)


def _joined(
    tensors: Sequence[torch.Tensor], like: torch.Tensor
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """New flat memory for all of them, and each one's part of it in its shape."""
    for tensor in tensors:
        _require_strided(tensor)
        _require_alike(tensor, like)
    sizes = [tensor.numel() for tensor in tensors]
    whole = torch.empty(sum(sizes), dtype=like.dtype, device=like.device)
    parts = zip(whole.split(sizes), tensors, strict=True)
    return whole, [part.view(tensor.shape) for part, tensor in parts]
