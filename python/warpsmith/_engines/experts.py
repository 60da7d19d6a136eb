"""An engine's routed experts on our kernels: the part that both plug-ins share.

Both engines keep gate and up in a parameter named `w13_weight`, and down in `w2_weight`. Every call
reads them from the engine's layer afresh, so that the engine may overwrite, move or replace them.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import Tensor

from .. import _native
from .._activations import Activation
from .._allocate import new_operand
from .._gemm import to_fnuz
from .._preload import preloading
from .._support import why_unsupported
from .._torch import SCALE_BLOCK, Operand, values_of
from ..moe import Layer, Mlp
from . import logger
from .packed import Coding, PackedParameters

Format = Literal["16-bit", "fp8", "block fp8"] | Coding

# What `warpsmith prewarm` covers unless it is told otherwise.
_PREWARMED_TOKENS = 8192
# More rows of an expert choose no other kernels.
_MASKED_ROWS = 1 << 14


class Unsupported(Exception):
    """Why a layer stays with the engine."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def fp8_format(block: Any) -> Format:
    """The format of FP8 weights with scales for such blocks, or with no blocks."""
    is_ours = block is None or list(block) == [SCALE_BLOCK, SCALE_BLOCK]
    require(is_ours, f"its FP8 scales cover blocks of {block}, not 128 by 128")
    return "fp8" if block is None else "block fp8"


def int4_format(
    bits: int,
    group: int | None,
    is_reordered: object,
    has_zero_points: bool,
    layout: Any = "compressed-tensors",
) -> Coding:
    require(bits == 4, f"its integers have {bits} bits")
    require(not is_reordered or is_reordered in ("weight", "static"), "it has activation order")
    if group not in (32, 64, 128):
        raise Unsupported(f"its int4 groups have the size {group}, not 32, 64 or 128")
    names = "qweight", "scales", "qzeros"
    if layout == "compressed-tensors":
        names = "weight_packed", "weight_scale", "weight_zero_point"
    return Coding("int4", names[: 2 + has_zero_points], group, layout)


@dataclass(frozen=True)
class Settings:
    """What an engine knows of a layer before its weights are loaded. Sizes are this rank's."""

    format: Format
    dtype: torch.dtype
    device: torch.device
    experts: int
    all_experts: int
    hidden: int
    intermediate: int
    top_k: int
    max_tokens: int
    activation: Activation
    # Whether the rows of gate and up alternate.
    interleaved: bool
    # The parameters' names after "w13_" and "w2_".
    scale_name: str
    bias_name: str | None
    # Whether the checkpoint's activation scales are used, if it has any.
    static_scales: bool
    batch_invariant: bool
    is_gated: bool = True
    weighted: bool = True
    routed_scale: float = 1.0
    # The layouts in which tokens can arrive.
    takes_tokens: bool = True
    takes_masked_rows: bool = False
    takes_fp8_rows: bool = False

    @property
    def is_fp8(self) -> bool:
        return self.format in ("fp8", "block fp8")

    @property
    def packed(self) -> PackedParameters | None:
        if not isinstance(self.format, Coding):
            return None
        sizes = self.hidden, self.intermediate
        return PackedParameters(self.format, self.dtype, *sizes, self.is_gated, self.interleaved)


class Experts:
    """Making one raises `Unsupported` if the library would refuse a call with these settings."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._max_tokens = settings.max_tokens
        if reason := _refusal(settings):
            raise Unsupported(reason)

    def prepare(self, layer: torch.nn.Module) -> None:
        """Takes the loaded weights, and loads every kernel. A reload calls it again."""
        it = self.settings
        if packed := it.packed:
            packed.pack(layer)
        elif it.is_fp8:
            _prepare_fp8(it, layer)
        is_static = _static_scales(it, layer) is not None
        scales = getattr(layer, f"w2_{it.scale_name}", None)
        # Activations are tuples, so two kinds with the same constants are equal.
        form = (
            type(it.activation),
            is_static,
            None if scales is None else (scales.shape, scales.dtype),
        )
        if (it, form) not in _loaded:
            _loaded[it, form] = _load_kernels(it, _mlp(it, layer))
        self._max_tokens = _loaded[it, form]

    def run(
        self,
        layer: torch.nn.Module,
        x: Operand,
        ids: Tensor,
        weights: Tensor,
        out: Tensor,
        *,
        expert_map: Tensor | None = None,
        workspace: Tensor | None = None,
    ) -> None:
        """For `x` of [tokens, hidden]. Without a map, `ids` count from this rank's first expert."""
        moe, step = _layer(self.settings, _mlp(self.settings, layer), expert_map), self._max_tokens
        if ids.shape[0] <= step:
            moe(x, ids, weights, out=out, workspace=workspace)
            return
        # One larger call could need a kernel that is not loaded.
        for start in range(0, ids.shape[0], step):
            part = slice(start, start + step)
            rows = (x[0][part], x[1][part]) if isinstance(x, tuple) else x[part]
            moe(rows, ids[part], weights[part], out=out[part], workspace=workspace)

    def run_masked(
        self,
        layer: torch.nn.Module,
        x: Operand,
        counts: Tensor,
        expected_rows: int,
        out: Tensor,
        *,
        workspace: Tensor | None = None,
    ) -> None:
        """For `x` of [experts, rows, hidden], as a low-latency dispatch leaves it."""
        _mlp(self.settings, layer)(
            x,
            counts=counts,
            expected_rows=max(1, min(expected_rows, values_of("x", x).shape[1], self._max_tokens)),
            out=out,
            workspace=workspace,
            batch_invariant=self.settings.batch_invariant,
        )


# The most tokens of a call whose kernels are loaded, for each kind of layer.
_loaded: dict[tuple[Settings, object], int] = {}
_reported: set[str] = set()


def report(engine: str, layer: str, outcome: Experts | Unsupported) -> None:
    """One line for the first layer that has this outcome."""
    if isinstance(outcome, Experts):
        format = outcome.settings.format
        key: str = format.format if isinstance(format, Coding) else format
        log, text = logger(engine).info, f"runs the {key} experts of {layer} and of layers like it"
    else:
        key = str(outcome)
        log, text = logger(engine).warning, f"leaves {layer} and layers like it to {engine}: {key}"
    if key not in _reported:
        _reported.add(key)
        log("Warpsmith %s", text)


def _mlp(it: Settings, layer: Any) -> Mlp:
    biases = None
    if it.bias_name is not None:
        biases = getattr(layer, f"w13_{it.bias_name}"), getattr(layer, f"w2_{it.bias_name}")
    if packed := it.packed:
        gate, up = (None, *packed.weights(layer, "w13"))[-2:]
        three: Any = biases and (None, *packed.halves(biases[0]), biases[1])[-3:]
        return Mlp(gate, up, packed.weights(layer, "w2")[0], three, it.activation)
    gate_up, down = layer.w13_weight, layer.w2_weight
    if it.is_fp8:
        gate_up = gate_up, getattr(layer, f"w13_{it.scale_name}")
        down = down, getattr(layer, f"w2_{it.scale_name}")
    if not it.is_gated:
        # An engine may keep room for the scale of a gate too.
        if it.format == "fp8" and gate_up[1].dim() == 2:
            gate_up = gate_up[0], gate_up[1][:, 0]
        three = biases and (None, *biases)
        return Mlp(None, gate_up, down, three, it.activation, _static_scales(it, layer))
    return Mlp.fused(
        gate_up,
        down,
        interleaved=it.interleaved,
        biases=biases,
        activation=it.activation,
        static_scales=_static_scales(it, layer),
    )


def _layer(it: Settings, mlp: Mlp, expert_map: Tensor | None) -> Layer:
    return Layer(
        mlp,
        # This tells the planner that other ranks take most of the slots.
        part_of=(0, it.all_experts) if expert_map is None else None,
        weighted=it.weighted,
        scale=it.routed_scale,
        batch_invariant=it.batch_invariant,
        expert_map=expert_map,
    )


def _static_scales(it: Settings, layer: Any) -> tuple[Tensor, Tensor] | None:
    if not (it.is_fp8 and it.static_scales) or getattr(layer, "w13_input_scale", None) is None:
        return None
    return layer.w13_input_scale[:1], layer.w2_input_scale[:1]


def _prepare_fp8(it: Settings, layer: Any) -> None:
    """Shapes stay as the checkpoint has them, so that the engine's loaders go on working."""
    for stem in ("w13", "w2"):
        weight, scales = getattr(layer, f"{stem}_weight"), getattr(layer, f"{stem}_{it.scale_name}")
        input_scales = getattr(layer, f"{stem}_input_scale", None)
        if input_scales is not None:
            input_scales.data.fill_(input_scales.max())
        if weight.dtype == torch.float8_e4m3fn and _native.takes_fnuz("weights", weight):
            weight.data, scales.data = to_fnuz((weight.data, scales.data))
            if input_scales is not None:
                input_scales.data.mul_(2)


def _every_call(it: Settings, mlp: Mlp, tokens: int) -> None:
    """Makes each form of call that the engine can make, on tensors with no memory."""
    like = torch.empty(0, dtype=it.dtype, device="meta")
    types = [it.dtype, values_of("weights", mlp.down).dtype][: 1 + it.takes_fp8_rows]
    for dtype in types:
        if it.takes_tokens:
            x, out = (
                new_operand(like, (tokens, it.hidden), dtype),
                like.new_empty(tokens, it.hidden),
            )
            for id_type, weight_type in [(torch.int32, torch.float32), (torch.int64, it.dtype)]:
                ids = like.new_empty((tokens, it.top_k), dtype=id_type)
                _layer(it, mlp, None)(x, ids, torch.empty_like(ids, dtype=weight_type), out=out)
        if it.takes_masked_rows:
            shape = it.experts, min(tokens, _MASKED_ROWS), it.hidden
            mlp(
                new_operand(like, shape, dtype),
                counts=like.new_empty(it.experts, dtype=torch.int32),
                out=like.new_empty(shape),
                batch_invariant=it.batch_invariant,
            )


def _load_kernels(it: Settings, mlp: Mlp) -> int:
    """Returns the most tokens of a call that they cover."""
    tokens = it.max_tokens
    with preloading(it.device):
        try:
            _every_call(it, mlp, tokens)
        except _native.Error:
            # A bundle may cover fewer tokens than the engine allows, with compiling forbidden.
            if tokens <= _PREWARMED_TOKENS:
                raise
            tokens = _PREWARMED_TOKENS
            _every_call(it, mlp, tokens)
    return tokens


@cache
def _refusal(it: Settings) -> str | None:
    if isinstance(it.format, Coding) and (
        it.hidden % it.format.group or it.intermediate % it.format.group
    ):
        return f"groups of {it.format.group} do not divide {it.hidden} and {it.intermediate}"
    try:
        is_fnuz = _native.takes_fnuz("its weights", torch.empty(0, device=it.device))
    except (ValueError, _native.Error) as refusal:
        return str(refusal)
    layer = _imaginary_layer(it, torch.float8_e4m3fnuz if is_fnuz else torch.float8_e4m3fn)
    return why_unsupported(lambda: _every_call(it, _mlp(it, layer), it.max_tokens), it.device)


def _imaginary_layer(it: Settings, fp8: torch.dtype) -> SimpleNamespace:
    """The parameters as `prepare` will leave them."""

    def empty(*shape: int, dtype: torch.dtype = it.dtype) -> Tensor:
        return torch.empty(it.experts, *shape, dtype=dtype, device="meta")

    tensors = it.packed.imaginary(it.experts) if it.packed else {}
    for stem, parts, n, k in [
        ("w13", 1 + it.is_gated, it.intermediate, it.hidden),
        ("w2", 1, it.hidden, it.intermediate),
    ]:
        blocks = (parts * -(-n // SCALE_BLOCK), -(-k // SCALE_BLOCK))
        scales = blocks if it.format == "block fp8" else ()
        tensors[f"{stem}_weight"] = empty(parts * n, k, dtype=fp8 if it.is_fp8 else it.dtype)
        tensors[f"{stem}_{it.scale_name}"] = empty(*scales, dtype=torch.float32)
        tensors[f"{stem}_{it.bias_name}"] = empty(parts * n)
    return SimpleNamespace(**tensors)
