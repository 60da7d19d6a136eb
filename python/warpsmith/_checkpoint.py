"""One rank's share of a checkpoint's layer, in PyTorch's memory."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from . import _native
from ._activations import activation_of
from ._latent import Latent
from ._mlp import Mlp
from ._router import Router
from ._torch import require_counts
from ._weights import Packed, Quantized, Weights

if TYPE_CHECKING:
    import torch

_TYPES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
    "e4m3fn": "float8_e4m3fn",
    "e4m3fnuz": "float8_e4m3fnuz",
    "uint8": "uint8",
    "int32": "int32",
}


def reading(
    family: str | None, redundant: Sequence[int], fp8: bool | None, fp4: bool
) -> _native._Reading:
    """What a caller may add to a model's config."""
    for expert in redundant:
        require_counts(0, redundant_experts=expert)
    return family, list(redundant), fp8, fp4


class Share:
    """Its tensors by name, and how they make a layer, as src/model/assembly.rs describes it."""

    def __init__(
        self,
        reading: _native._Reading,
        ep: int,
        tp: int,
        rank: int,
        own_tokens: bool,
        device: torch.device | str | int,
    ) -> None:
        import torch

        require_counts(1, ep=ep, tp=tp)
        require_counts(0, rank=rank)
        self._reading, self._ranks, self._rank = reading, (ep, tp, own_tokens), rank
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
        _native.load(
            path, self._reading, self._ranks, (layer, self._rank), loaded, self._like, place
        )
        raise_versions(list(self.tensors.values()))

    def layer_arguments(self) -> dict[str, Any]:
        """Those of `moe.Layer`, once it has been read."""
        assembly, tensors = json.loads(self._assembly or ""), self.tensors
        find = tensors.get

        def weights(matrix: dict[str, Any]) -> Weights:
            match matrix:
                case {"format": "mxfp4", "data": data, "n": n, "k": k, "activations": activations}:
                    return Packed(tensors[data], n, k, activations != "bf16")
                case {"format": name, "data": data, "n": n, "k": k, "activations": activations}:
                    return Quantized(tensors[data], n, k, name, activations, find(matrix["scales"]))
                case {"kind": "scaled"}:
                    return tensors[matrix["values"]], tensors[matrix["scales"]]
            return tensors[matrix["values"]]

        def mlp(projections: dict[str, Any]) -> Mlp:
            *gate, up, down = map(weights, projections["matrices"])
            biases: Any = tuple(map(find, projections["biases"]))
            scales: Any = tuple(map(find, projections["static_scales"]))
            constants = tuple(map(float, projections["constants"]))
            activation = activation_of(projections["activation"], constants)
            return Mlp(next(iter(gate), None), up, down, biases or None, activation, scales or None)

        latent = None
        if assembly["latent"]:
            down, up = map(weights, assembly["latent"])
            latent = Latent(down, up, find("latent_norm"), assembly["latent_epsilon"] or 0.0)
        gate_norm = find("gate_norm")
        return {
            "experts": mlp(assembly["experts"]),
            "shared": assembly["shared"] and mlp(assembly["shared"]),
            "router": Router(
                **assembly["router"],
                bias=find("router_bias"),
                expert_scales=find("expert_scales"),
                table=find("table"),
            ),
            "gate_norm": None if gate_norm is None else (gate_norm, assembly["gate_epsilon"]),
            "latent": latent,
            "weight_on_input": assembly["weight_on_input"],
            "part_of": tuple(assembly["part_of"]),
            **{name: find(name) for name in ("gate", "gate_bias", "shared_gate", "expert_map")},
        }
