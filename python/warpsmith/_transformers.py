"""Runs the experts of transformers' MoE models."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch import Tensor

from ._activations import activation_of, name_and_constants
from ._autograd import without_backward
from ._calls import is_compiling
from ._mlp import Mlp
from ._probe import first_matrix, form_of
from .moe import Layer


def register() -> None:
    try:
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    except ImportError as error:
        raise ImportError("experts_implementation needs transformers 5 or later") from error
    ALL_EXPERTS_FUNCTIONS.register("warpsmith", forward)


def forward(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Ids past the last expert, which stand for another rank's, add nothing."""
    name, constants, interleaved = _form(id(experts))
    if (dtype := experts.down_proj.dtype) not in (torch.bfloat16, torch.float16):
        raise ValueError(f"Warpsmith needs the model loaded as bfloat16 or float16, not {dtype}")
    names = first_matrix(experts), "down_proj"
    matrices = [getattr(experts, it) for it in names]
    biases = [getattr(experts, f"{it}_bias") for it in names if experts.has_bias]

    def compute() -> Tensor:
        slots, parts = ids, [it.mT if experts.is_transposed else it for it in matrices] + biases
        if parts[0].stride(-1) != 1 and not is_compiling():
            slots, parts = _only_chosen(ids, parts)
        first, down = (it if it.stride(-1) == 1 else it.contiguous() for it in parts[:2])
        pair, activation = (parts[2], parts[3]) if biases else None, activation_of(name, constants)
        if experts.has_gate:
            mlp = Mlp.fused(
                first, down, interleaved=interleaved, biases=pair, activation=activation
            )
        else:
            mlp = Mlp(None, first, down, pair and (None, *pair), activation)
        return Layer(mlp)(x.to(dtype).contiguous(), slots, weights).to(x.dtype)

    return without_backward(compute, x, weights, *matrices, *biases)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _form(address: int) -> tuple[str, tuple[float, ...], bool]:
    """That of the caller's module, in plain values, which torch.compile can hold as constants.

    PyTorch 2.11 cannot pass a module to such a function, but it does trace `id`.
    """
    activation, interleaved = form_of(ctypes.cast(address, ctypes.py_object).value)
    return *name_and_constants(activation), interleaved


def _only_chosen(ids: Tensor, parts: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """An expert for each slot, where that is less to copy than all of them.

    Kernels need contiguous rows, and a parameter must keep its strides to stay savable.
    """
    # A power of two, as each number of experts has its own kernels.
    experts, count = len(parts[0]), 1 << (ids.numel() - 1).bit_length()
    if count >= experts:
        return ids, parts
    chosen = torch.nn.functional.pad(ids.flatten(), (0, count - ids.numel())).clamp(0, experts - 1)
    slots = torch.arange(ids.numel(), device=ids.device).view(ids.shape)
    is_here = (ids >= 0) & (ids < experts)
    return slots.where(is_here, -1), [it.index_select(0, chosen) for it in parts]
