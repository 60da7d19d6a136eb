"""The MoE layer as a `torch.nn.Module`. Importing this imports PyTorch."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import moe
from ._autograd import without_backward

__all__ = ["Moe"]


class Moe(torch.nn.Module):  # type: ignore[misc]
    """A `moe.Layer`, for inference: there is no backward pass, and one that reaches it raises.

    It has no parameters and adds nothing to a state dict, as its weights may be packed for one
    device. `to` moves them and keeps their types.

    Attributes:
        layer: The layer that it runs.
    """

    def __init__(self, layer: moe.Layer) -> None:
        if not isinstance(layer, moe.Layer):
            raise TypeError(f"layer: must be a warpsmith.moe.Layer, not {type(layer).__name__}")
        super().__init__()
        self.layer = layer

    def forward(
        self,
        x: Tensor,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        token_ids: Tensor | None = None,
        gate_input: Tensor | None = None,
    ) -> Tensor:
        """The result for `x` of [..., hidden]. `ids` and `weights` are [..., top_k]."""
        rows, *routing, gate_rows = [
            None if it is None else it.reshape(-1, it.shape[-1])
            for it in (x, ids, weights, gate_input)
        ]
        tokens = None if token_ids is None else token_ids.flatten()
        return without_backward(
            lambda: self.layer(rows, *routing, token_ids=tokens, gate_input=gate_rows).view(
                x.shape
            ),
            x,
            weights,
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Moe:
        moved: dict[int, Any] = {}

        def move(tensor: Tensor) -> Tensor:
            device = fn(tensor.new_empty(0)).device
            if device == tensor.device:
                return tensor
            # Whole storages move, so that padded rows and fused weights keep their strides.
            storage = tensor.untyped_storage()
            if storage._cdata not in moved:
                whole = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
                moved[storage._cdata] = whole.to(device).untyped_storage()
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            return tensor.new_empty(0, device=device).set_(moved[storage._cdata], *layout)

        layer = copy.copy(self.layer)
        layer._parts, layer._own_routing = _mapped(move, (layer._parts, layer._own_routing))
        if moved and layer._exchange is not None:
            raise ValueError("a layer over an exchange stays on its group's device")
        if moved:
            layer._share, self.layer = None, layer
        return self

    def extra_repr(self) -> str:
        return "for inference only"


def _mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value`, with each tensor inside it replaced."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, moe.Router):
        fields = {name: _mapped(function, it) for name, it in vars(value).items()}
        return dataclasses.replace(value, **fields)
    if isinstance(value, tuple):
        items = [_mapped(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value
