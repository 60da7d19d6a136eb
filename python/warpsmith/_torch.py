"""What the package needs from PyTorch, which is imported only once a tensor has been passed."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar
from weakref import WeakValueDictionary

from . import _native

if TYPE_CHECKING:
    from torch import Tensor, dtype

Operand: TypeAlias = "Tensor | tuple[Tensor, Tensor]"
"""A tensor, or FP8 values with their float32 scales."""


class Packed(NamedTuple):
    """MXFP4 matrices of `n` by `k`, in an order that suits their device and is not for storing."""

    data: Tensor
    n: int
    k: int
    takes_fp8: bool = False

    def expert(self, index: int) -> Packed:
        """One of the matrices, in the same memory."""
        return self._replace(data=self.data[index])

    def for_fp8(self) -> Packed:
        """The same memory, for FP8 activations. Only sm_100a and gfx950 multiply those."""
        return self._replace(takes_fp8=True)


Weights: TypeAlias = "Operand | Packed"
# A call returns its `out`, which is a pair only if the caller made it one.
Out = TypeVar("Out", bound="Operand")

SCALE_BLOCK = 128
_ROW_ALIGNMENT = 16
# DLPack's kinds of device, and one for tensors with no memory.
_META, _CPU, _CUDA, _ROCM = 0, 1, 2, 10


def torch() -> ModuleType:
    """The module, which whoever made a tensor has imported already."""
    return sys.modules["torch"]


def is_compiling() -> bool:
    return "torch" in sys.modules and bool(sys.modules["torch"].compiler.is_compiling())


def calls() -> Any:
    """The native functions; or, under torch.compile, PyTorch ops that take the same arguments."""
    # Every call comes through here, so `is_compiling` is spelt out.
    if "torch" not in sys.modules or not sys.modules["torch"].compiler.is_compiling():
        return _native
    from . import _ops

    return _ops


class Link(NamedTuple):
    """How a PyTorch op finds an object of several ranks.

    Its ops all claim to write `order`, so that no compiler moves or drops one.
    """

    number: int
    order: Tensor


linked: WeakValueDictionary[int, Any] = WeakValueDictionary()
_numbers = itertools.count(2)


def link(owner: object, like: Tensor) -> Link:
    number = next(_numbers)
    linked[number] = owner
    return Link(number, like.new_empty(1))


def values_of(name: str, operand: Weights) -> Tensor:
    values = operand[0] if isinstance(operand, tuple) and operand else operand
    if "torch" not in sys.modules or not isinstance(values, torch().Tensor):
        kind = type(values).__name__
        if hasattr(values, "__dlpack__"):
            kind += ", unless the call is given its out and any workspace"
        raise TypeError(f"{name}: must be a torch tensor, not {kind}")
    return values


def pair(operand: Operand) -> tuple[Tensor, Tensor | None]:
    return operand if isinstance(operand, tuple) else (operand, None)


def require_counts(least: int, **counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or not least <= count < 2**32:
            raise ValueError(f"{name}: must be a whole number from {least} up, not {count!r}")


def export(name: str, tensor: Any) -> object:
    """The DLPack capsule of another library's tensor, which is then ready on the current stream."""
    is_torch = "torch" in sys.modules and isinstance(tensor, torch().Tensor)
    if is_torch or not hasattr(tensor, "__dlpack__"):
        return None
    kind, index = tensor.__dlpack_device__()
    # For CUDA, the protocol calls the default stream 1.
    stream = current_stream(index) or int(kind == _CUDA) if kind in (_CUDA, _ROCM) else None
    try:
        return tensor.__dlpack__(stream=stream)
    except BufferError as refusal:
        raise ValueError(f"{name}: cannot be shared: {refusal}") from None


def describe(name: str, tensor: Tensor) -> tuple[int, int, int, str, Sequence[int], Sequence[int]]:
    """A tensor's DLPack device kind and index, address, dtype, shape and strides."""
    if values_of(name, tensor) is not tensor:
        raise TypeError(f"{name}: must be one tensor, without scales")
    gpu = _ROCM if torch().version.hip else _CUDA
    kind = {"meta": _META, "cpu": _CPU, "cuda": gpu}.get(tensor.device.type)
    if kind is None:
        raise ValueError(f"{name}: must be on a GPU, not on {tensor.device}")
    if tensor.layout != torch().strided:
        raise ValueError(f"{name}: must be a dense tensor, not {tensor.layout}")
    index, address = tensor.device.index or 0, tensor.data_ptr()
    if kind == _META:
        # Rules about overlap need each storage to lie apart.
        base = (tensor.untyped_storage()._cdata // 16 % 4_194_301 + 1) << 40
        address = base + tensor.storage_offset() * tensor.element_size()
    return kind, index, address, str(tensor.dtype), tensor.shape, tensor.stride()


def current_stream(device: int) -> int:
    """PyTorch's, or the default one where that is not in use."""
    if "torch" not in sys.modules or not torch().cuda.is_initialized():
        return 0
    return int(torch().cuda.current_stream(device).cuda_stream)


def is_fp8(element: dtype) -> bool:
    return element in (torch().float8_e4m3fn, torch().float8_e4m3fnuz)


def result_type(values: Tensor) -> dtype:
    """What a product of `values` gives unless told otherwise."""
    return torch().bfloat16 if is_fp8(values.dtype) else values.dtype


def padded(like: Tensor, shape: Sequence[int], element: dtype) -> Tensor:
    """An uninitialised tensor whose rows start at multiples of 16 bytes."""
    *lead, columns = shape or (1,)
    padding = -columns % (_ROW_ALIGNMENT // element.itemsize)
    whole = like.new_empty((*lead, columns + padding), dtype=element)
    return whole[..., :columns] if padding else whole


def new_operand(like: Tensor, shape: Sequence[int], element: dtype) -> Operand:
    """An uninitialised result. FP8 gets padded rows and column-major block scales."""
    if not is_fp8(element) or len(shape) < 2:
        return like.new_empty(shape, dtype=element)
    *lead, rows, columns = shape
    scales = padded(like, (*lead, -(-columns // SCALE_BLOCK), rows), torch().float32)
    return padded(like, shape, element), scales.mT
