"""What the native module asks about a tensor whose type has no DLPack exchange table."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ._torch import torch, values_of

if TYPE_CHECKING:
    from torch import Tensor

# DLPack's kinds of device, and one for tensors with no memory.
_META, _CPU, _CUDA, _ROCM = 0, 1, 2, 10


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
