"""An engine's MXFP4 parameters, exchanged for packed ones so that only one copy stays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from .. import mxfp4
from ..mxfp4 import Packed

# The parameters that replace each of the engine's. Their first dimension is the expert, so an
# engine that rebalances experts moves them like any other.
PACKED = {"w13": ("w1_packed", "w3_packed"), "w2": ("w2_packed",)}
BLOCK = 32


def whole_blocks(channels: int) -> int:
    """Ranks share out the channels by blocks, and the last rank's share is padded."""
    return -(-channels // BLOCK) * BLOCK


@dataclass(frozen=True)
class Mxfp4Parameters:
    """The engine may have padded `intermediate` further, and that padding is not packed."""

    hidden: int
    intermediate: int
    interleaved: bool

    def halves(self, gate_up: Tensor) -> tuple[Tensor, Tensor]:
        both = torch.unflatten(gate_up, 1, (-1, 2) if self.interleaved else (2, -1))
        gate, up = both.unbind(1 + self.interleaved)
        return gate[:, : self.intermediate], up[:, : self.intermediate]

    def weights(self, layer: Any) -> tuple[Packed, Packed, Packed]:
        gate, up = self._packed(layer, "w13")
        return gate, up, self._packed(layer, "w2")[0]

    def pack(self, layer: Any) -> None:
        for stem, names in PACKED.items():
            if hasattr(layer, names[0]):
                continue
            stored = getattr(layer, f"{stem}_weight"), getattr(layer, f"{stem}_weight_scale")
            for name, matrix in zip(names, self._matrices(stem, *stored), strict=True):
                data = mxfp4.pack(*matrix).data
                layer.register_parameter(name, torch.nn.Parameter(data, requires_grad=False))
            shapes = [parameter.shape for parameter in stored]
            for index, parameter in enumerate(stored):
                # The engine still asks them for the number of experts, and loads through them.
                parameter.data = parameter.new_zeros(len(parameter), 1, 1)
                parameter.weight_loader = self._repacking(layer, stem, shapes, index)

    def _packed(self, layer: Any, stem: str) -> list[Packed]:
        n, k = (self.intermediate, self.hidden)[:: 1 if stem == "w13" else -1]
        return [Packed(getattr(layer, name), n, k) for name in PACKED[stem]]

    def _matrices(self, stem: str, codes: Tensor, scales: Tensor) -> list[tuple[Tensor, Tensor]]:
        if stem == "w13":
            return list(zip(self.halves(codes), self.halves(scales), strict=True))
        return [(codes[..., : self.intermediate // 2], scales[..., : self.intermediate // BLOCK])]

    def _repacking(
        self, layer: Any, stem: str, shapes: list[torch.Size], index: int
    ) -> Callable[..., Any]:
        """The loader of the codes (0) or the scales (1), for updates while the engine serves.

        The engine's own loader sees the checkpoint's layout, for as long as it runs.
        """
        load = getattr(layer, (f"{stem}_weight", f"{stem}_weight_scale")[index]).weight_loader

        @wraps(load)
        def load_and_repack(param: Tensor, *arguments: Any, **named: Any) -> Any:
            placeholder, stored = param.data, [param.new_zeros(shape) for shape in shapes]
            pairs = list(zip(self._matrices(stem, *stored), self._packed(layer, stem), strict=True))
            for matrix, packed in pairs:
                mxfp4.unpack(packed, out=matrix)
            param.data = stored[index]
            try:
                result = load(param, *arguments, **named)
            finally:
                param.data = placeholder
            for matrix, packed in pairs:
                mxfp4.pack(*matrix, out=packed)
            return result

        return load_and_repack
