"""One rank's share of a checkpoint's layer, in PyTorch's memory."""

from __future__ import annotations

import json
import os
from typing import TYPE_CHECKING, Any

from . import _native
from ._activations import activation_of
from ._mlp import Mlp
from ._router import Router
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
    """Its tensors by name, and how they make a layer, as src/model/assembly.rs describes it."""

    def __init__(
        self, ep: int, tp: int, rank: int, own_tokens: bool, device: torch.device | str | int
    ) -> None:
        import torch

        require_counts(1, ep=ep, tp=tp)
        require_counts(0, rank=rank)
        self._ranks, self._rank = (ep, tp, own_tokens), rank
        self._like = torch.empty(0, device=device)
        self.tensors: dict[str, torch.Tensor] = {}
        self._assembly: str | None = None

    def read(self, folder: str | os.PathLike[str], layer: int) -> None:
        """Allocates the tensors the first time, and overwrites them afterwards."""
        import torch

        from ._autograd import raise_versions

        def place(parts: list[tuple[str, str, list[int]]], assembly: str) -> list[torch.Tensor]:
            if self._assembly is None:
                self._assembly = assembly
                self.tensors = {
                    name: self._like.new_empty(shape, dtype=getattr(torch, _TYPES[dtype]))
                    for name, dtype, shape in parts
                }
            return list(self.tensors.values())

        require_counts(0, layer=layer)
        path, loaded = os.fspath(folder), self._assembly
        _native.load(path, self._ranks, (layer, self._rank), loaded, self._like, place)
        raise_versions(list(self.tensors.values()))

    def layer_arguments(self) -> dict[str, Any]:
        """Those of `moe.Layer`, once it has been read."""
        assembly, find = json.loads(self._assembly or ""), self.tensors.get
        activation = activation_of(assembly["activation"], tuple(assembly["constants"]))

        def weights(matrix: dict[str, Any]) -> Weights:
            match matrix["kind"]:
                case "packed":
                    data = self.tensors[matrix["data"]]
                    return Packed(data, matrix["n"], matrix["k"], format=matrix["format"])
                case "scaled":
                    return self.tensors[matrix["values"]], self.tensors[matrix["scales"]]
            return self.tensors[matrix["values"]]

        def mlp(projections: dict[str, Any]) -> Mlp:
            gate, up, down = map(weights, projections["matrices"])
            biases: Any = tuple(map(find, projections["biases"]))
            return Mlp(gate, up, down, biases or None, activation)

        return {
            "experts": mlp(assembly["experts"]),
            "shared": assembly["shared"] and mlp(assembly["shared"]),
            "gate": find(assembly["gate"]),
            "gate_bias": find(assembly["gate_bias"]),
            "router": Router(**assembly["router"], bias=find(assembly["router_bias"])),
            "part_of": tuple(assembly["part_of"]),
        }
