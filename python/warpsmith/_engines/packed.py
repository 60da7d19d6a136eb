"""An engine's quantised parameters, exchanged for packed ones so that only one copy stays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, Literal

import torch
from torch import Tensor

from .. import _native, formats, mxfp4
from .._weights import MX_BLOCK, Packed, Quantized


def whole_blocks(channels: int) -> int:
    """Ranks share out MXFP4's channels by blocks, and the last rank's share is padded."""
    return -(-channels // MX_BLOCK) * MX_BLOCK


@dataclass(frozen=True)
class Coding:
    """How an engine's parameters hold weights that we pack."""

    format: Literal["mxfp4", "mxfp8", "nvfp4", "int4"]
    # After "w13_" and "w2_": the codes, their scales, and any zero points or global scales.
    names: tuple[str, ...] = ("weight", "weight_scale")
    group: int = MX_BLOCK
    layout: Literal["compressed-tensors", "awq", "gptq", "gptq_v2"] = "compressed-tensors"

    @property
    def packed_format(self) -> str:
        zero_points = "_zp" * (len(self.names) == 3)
        return f"int4_g{self.group}{zero_points}" if self.format == "int4" else self.format


MXFP4 = Coding("mxfp4")
COMPRESSED_MXFP4 = Coding("mxfp4", ("weight_packed", "weight_scale"))
MXFP8 = Coding("mxfp8")
NVFP4 = Coding("nvfp4", ("weight", "weight_scale", "weight_scale_2"), 16)
COMPRESSED_NVFP4 = Coding("nvfp4", ("weight_packed", "weight_scale", "weight_global_scale"), 16)


@dataclass(frozen=True)
class PackedParameters:
    """The engine may have padded MXFP4's `intermediate` further, and that padding is not packed."""

    coding: Coding
    dtype: torch.dtype
    hidden: int
    intermediate: int
    is_gated: bool
    interleaved: bool

    def names(self, stem: str) -> tuple[str, ...]:
        """Their first dimension is the expert, so an engine rebalances them like any other."""
        return ("w2_packed",) if stem == "w2" else ("w1_packed", "w3_packed")[not self.is_gated :]

    def halves(self, gate_up: Tensor, axis: int = 1) -> list[Tensor]:
        """Gate and up, or just up."""
        if not self.is_gated:
            return [gate_up]
        both = torch.unflatten(gate_up, axis, (-1, 2) if self.interleaved else (2, -1))
        halves = both.unbind(axis + self.interleaved)
        return [it[:, : self.intermediate] if axis == 1 else it for it in halves]

    def weights(self, layer: Any, stem: str) -> list[Packed | Quantized]:
        (n, k), (format, half) = self._sides(stem), self._format()
        return [
            Packed(getattr(layer, name), n, k)
            if format == "mxfp4"
            else Quantized(
                getattr(layer, name), n, k, format, half, getattr(layer, f"{name}_scale", None)
            )
            for name in self.names(stem)
        ]

    def imaginary(self, experts: int) -> dict[str, Tensor]:
        """What `pack` will leave, with no memory."""
        tensors, like = {}, torch.empty(0, dtype=torch.uint8, device="meta")
        for stem in ("w13", "w2"):
            n, k = self._sides(stem)
            for name in self.names(stem):
                tensors[name] = like.new_empty(experts, *_native.packed_shape(self._format(), n, k))
                if self.coding.format == "nvfp4":
                    tensors[f"{name}_scale"] = like.new_empty(experts, n, dtype=torch.float32)
        return tensors

    def pack(self, layer: Any) -> None:
        for stem in ("w13", "w2"):
            if hasattr(layer, self.names(stem)[0]):
                continue
            stored = [getattr(layer, f"{stem}_{name}") for name in self.coding.names]
            for name, matrix in zip(self.names(stem), self._matrices(stem, stored), strict=True):
                packed = self._packed(*matrix)
                for key, it in (
                    (name, packed.data),
                    (f"{name}_scale", getattr(packed, "scales", None)),
                ):
                    if it is not None:
                        layer.register_parameter(key, torch.nn.Parameter(it, requires_grad=False))
            shapes = [parameter.shape for parameter in stored]
            can_unpack = self.coding.format == "mxfp4" and all(
                it.dtype == torch.uint8 for it in stored
            )
            for index, parameter in enumerate(stored):
                # The engine still asks them for the number of experts, and loads through them.
                parameter.data = parameter.new_zeros(len(parameter), 1, 1)
                load = self._repacking(parameter.weight_loader, layer, stem, shapes, index)
                # Some classes of parameter show it through a property that cannot be set.
                key = "_weight_loader" if hasattr(parameter, "_weight_loader") else "weight_loader"
                setattr(parameter, key, load if can_unpack else self._refuse)
            if not hasattr(layer, f"{stem}_weight"):
                setattr(layer, f"{stem}_weight", stored[0].data)

    def _format(self) -> tuple[str, str]:
        return (
            self.coding.packed_format,
            "fp16" if self.dtype == torch.float16 and self.coding.format != "mxfp4" else "bf16",
        )

    def _sides(self, stem: str) -> tuple[int, int]:
        return (
            (self.intermediate, self.hidden) if stem == "w13" else (self.hidden, self.intermediate)
        )

    def _matrices(self, stem: str, stored: list[Tensor]) -> list[tuple[Tensor, ...]]:
        """Each projection's tensors, as its checkpoint has them."""
        is_own_layout = self.coding.layout == "compressed-tensors"
        if is_own_layout and getattr(stored[0], "is_transposed", False):
            stored = [it.mT for it in stored]
        if stem == "w13":
            halves = [self.halves(it, 1 if is_own_layout else 2) for it in stored]
            return list(zip(*halves, strict=True))
        if self.coding.format == "mxfp4":
            return [
                (
                    stored[0][..., : self.intermediate // 2],
                    stored[1][..., : self.intermediate // MX_BLOCK],
                )
            ]
        return [tuple(stored)]

    def _packed(
        self, codes: Tensor, scales: Tensor, third: Tensor | None = None
    ) -> Packed | Quantized:
        it = self.coding
        if it.format == "int4":
            return formats.pack_int4(
                codes, scales, third, group_size=it.group, layout=it.layout, dtype=self.dtype
            )
        if third is not None:
            factor = third.reciprocal() if it == COMPRESSED_NVFP4 else third
            return formats.pack_nvfp4(codes, scales, factor, dtype=self.dtype)
        # SGLang keeps DeepSeek-V4's powers of two as float32.
        scales = scales.to(torch.float8_e8m0fnu) if scales.dtype == torch.float32 else scales
        if it.format == "mxfp8":
            return formats.pack_mxfp8(codes, scales, dtype=self.dtype)
        return mxfp4.pack(codes.view(torch.uint8), scales)

    def _refuse(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError(
            f"Warpsmith has packed these {self.coding.format} experts, which cannot be overwritten "
            "tensor by tensor; reload the whole layer, or start without the plug-in"
        )

    def _repacking(
        self, load: Callable[..., Any], layer: Any, stem: str, shapes: list[torch.Size], index: int
    ) -> Callable[..., Any]:
        """The loader of MXFP4's codes (0) or scales (1), for updates while the engine serves.

        The engine's own loader sees the checkpoint's layout, for as long as it runs.
        """

        @wraps(load)
        def load_and_repack(param: Tensor, *arguments: Any, **named: Any) -> Any:
            placeholder, stored = param.data, [param.new_zeros(shape) for shape in shapes]
            pairs: list[Any] = list(
                zip(self._matrices(stem, stored), self.weights(layer, stem), strict=True)
            )
            for matrix, packed in pairs:
                mxfp4.unpack(packed, out=matrix)
            param.data = stored[index]
            try:
                result = load(param, *arguments, **named)
            finally:
                param.data = placeholder
            for (codes, scales), packed in pairs:
                mxfp4.pack(codes, scales, out=packed)
            return result

        return load_and_repack
