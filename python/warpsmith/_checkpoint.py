"""One rank's share of a checkpoint's layer, in PyTorch's memory."""

from __future__ import annotations

import json
import os
from typing import TYPE_CHECKING, Any

from . import _native
from ._gemm import ClampedSilu
from ._mlp import Mlp
from ._torch import Packed, Weights, require_counts

if TYPE_CHECKING:
    import torch

_TYPES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
    "e4m3fn": "float8_e4m3fn",
    "e4m3fnuz": "float8_e4m3fnuz",
    "uint8": "uint8",
}


class Share:
    """Its tensors by name, and in `facts` what the config says besides."""

    def __init__(
        self, ep: int, tp: int, rank: int, own_tokens: bool, device: torch.device | str | int
    ) -> None:
        import torch

        require_counts(1, ep=ep, tp=tp)
        require_counts(0, rank=rank)
        self._ranks, self._rank = (ep, tp, own_tokens), rank
        self._like = torch.empty(0, device=device)
        self.tensors: dict[str, torch.Tensor] = {}
        self.facts: dict[str, Any] = {}

    def read(self, folder: str | os.PathLike[str], layer: int) -> None:
        """Allocates the tensors the first time, and overwrites them afterwards."""
        import torch

        def place(name: str, dtype: str, shape: list[int]) -> torch.Tensor:
            if not self.facts:
                element = getattr(torch, _TYPES[dtype])
                self.tensors[name] = self._like.new_empty(shape, dtype=element)
            elif name not in self.tensors:
                raise ValueError(f"{folder}: has {name} in layer {layer}, unlike the loaded one")
            return self.tensors[name]

        require_counts(0, layer=layer)
        where = (layer, self._rank)
        facts = _native.load(os.fspath(folder), self._ranks, where, self._like, place)
        self.facts = self.facts or json.loads(facts)

    def mlp(self, name: str) -> Mlp:
        def weights(projection: str, n: int, k: int) -> Weights:
            values = self.tensors[f"{name}.{projection}"]
            if (scales := self.tensors.get(f"{name}.{projection}.scales")) is not None:
                return values, scales
            return values if values.is_floating_point() else Packed(values, n, k)

        sizes = self.facts["intermediate"], self.facts["hidden"]
        gate, up, down = (self.tensors.get(f"{name}.{it}.bias") for it in ("gate", "up", "down"))
        activation = self.facts["activation"]
        return Mlp(
            weights("gate", *sizes),
            weights("up", *sizes),
            weights("down", *reversed(sizes)),
            None if gate is None or up is None or down is None else (gate, up, down),
            ClampedSilu(**activation) if isinstance(activation, dict) else activation,
        )
