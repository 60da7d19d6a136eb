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

        from ._autograd import raise_versions

        def place(parts: list[tuple[str, str, list[int]]], facts: str) -> list[torch.Tensor]:
            if not self.tensors:
                self.facts = json.loads(facts)
                self.tensors = {
                    name: self._like.new_empty(shape, dtype=getattr(torch, _TYPES[dtype]))
                    for name, dtype, shape in parts
                }
            names = [name for name, _, _ in parts]
            if difference := self._difference(names, json.loads(facts)):
                raise ValueError(f"{folder}: layer {layer} {difference}; load it as a new layer")
            return [self.tensors[name] for name in names]

        require_counts(0, layer=layer)
        path, is_in_use = os.fspath(folder), bool(self.tensors)
        _native.load(path, self._ranks, (layer, self._rank), is_in_use, self._like, place)
        raise_versions(list(self.tensors.values()))

    def _difference(self, names: list[str], facts: dict[str, Any]) -> str | None:
        """What overwriting the tensors would not carry over."""
        for name in [*names, *self.tensors]:
            if (name in names) != (name in self.tensors):
                return f"{'has' if name in names else 'lacks'} {name}, unlike the loaded one"
        new, old = (it["router"] | it for it in (facts, self.facts))
        for key, value in new.items():
            if value != old[key]:
                return f"has {key} {value}, but the loaded one has {old[key]}"
        return None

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
