"""The native functions as PyTorch ops, which is how torch.compile sees them.

The package's wrappers are traced, so it is they that allocate results. An op only writes, and its
fake implementation has nothing to do. Each function here takes what its namesake in `_native` does.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _native
from ._autograd import forbid_traced_backward
from ._flat import FlatWeights, activation_of, flat_activation, flat_mlp, joined, mlp_of
from ._mlp import Mlp, new_workspace
from ._torch import Link, Operand, Weights, linked, pair
from .moe import Router

Options = tuple[int | None, bool]
Tensors = Sequence[Tensor | None]


def _writes(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def define(function: Callable[..., None]) -> Callable[..., None]:
        name = f"warpsmith::{function.__name__.lstrip('_')}"
        op: Callable[..., None] = torch.library.custom_op(name, function, mutates_args=names)
        torch.library.register_fake(name, lambda *arguments: None)
        parameters = list(inspect.signature(function).parameters)
        written = tuple(parameters.index(it) for it in names if it != "order")

        def call(*arguments: Any) -> None:
            lists = [it if isinstance(it, (list, tuple)) else [it] for it in arguments]
            tensors = [it for items in lists for it in items if isinstance(it, Tensor)]
            outputs = [arguments[index] for index in written]
            forbid_traced_backward(lambda: op(*arguments), outputs, tensors)

        return call

    return define


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _takes_fnuz(name: str, device: torch.device) -> bool:
    return _native.takes_fnuz(name, torch.empty(0, device=device))


def takes_fnuz(name: str, tensor: Tensor) -> bool:
    return bool(_takes_fnuz(name, tensor.device))


# ---- Products


@_writes("out", "out_scales")
def _gemm(
    a: Tensor,
    a_scales: Tensor | None,
    weights: Tensors,
    packing: Sequence[int],
    out: Tensor,
    out_scales: Tensor | None,
    activation: str,
    constants: Sequence[float],
    biases: Tensors,
    groups: Tensors,
    expected_rows: int | None,
    sms: int | None,
    batch_invariant: bool,
) -> None:
    b, up = map(FlatWeights(weights, packing).matrix, range(2))
    epilogue = up, activation_of(activation, constants), biases[0], biases[1]
    _native.gemm(
        joined(a, a_scales),
        b,
        joined(out, out_scales),
        epilogue,
        (groups[0], groups[1], groups[2]),
        expected_rows,
        (sms, batch_invariant),
    )


def gemm(
    a: Operand,
    b: Weights,
    out: Operand,
    epilogue: Any,
    groups: Tensors,
    expected_rows: int | None,
    options: Options,
) -> None:
    up, activation, *biases = epilogue
    _gemm(
        *pair(a),
        *FlatWeights.of(b, up),
        *pair(out),
        *flat_activation(activation),
        biases,
        list(groups),
        expected_rows,
        *options,
    )


@_writes("out", "out_scales")
def _quantize(x: Tensor, out: Tensor, out_scales: Tensor | None, sms: int | None) -> None:
    _native.quantize(x, joined(out, out_scales), sms)


def quantize(x: Tensor, out: Operand, sms: int | None) -> None:
    _quantize(x, *pair(out), sms)


@_writes("out")
def pack(source: Tensor, out: Tensor) -> None:
    _native.pack(source, out)


@_writes("out", "out_scales")
def _to_fnuz(source: Tensor, scales: Tensor | None, out: Tensor, out_scales: Tensor | None) -> None:
    _native.to_fnuz(joined(source, scales), joined(out, out_scales))


def to_fnuz(source: Operand, out: Operand) -> None:
    _to_fnuz(*pair(source), *pair(out))


# ---- The layer and its stages


def _flat_router(router: Router) -> tuple[Tensor | None, str, list[int], float]:
    counts = [router.top_k, router.groups, router.top_groups, int(router.renormalize)]
    return router.bias, router.scoring, counts, float(router.scale)


def _router_of(bias: Tensor | None, scoring: Any, counts: Sequence[int], scale: float) -> Router:
    top_k, groups, top_groups, renormalize = counts
    return Router(
        scoring,
        top_k,
        bias=bias,
        groups=groups,
        top_groups=top_groups,
        renormalize=bool(renormalize),
        scale=scale,
    )


@_writes("ids", "weights")
def _route(
    bias: Tensor | None,
    scoring: str,
    counts: Sequence[int],
    scale: float,
    logits: Tensor,
    ids: Tensor,
    weights: Tensor,
    sms: int | None,
) -> None:
    _native.route(_router_of(bias, scoring, counts, scale), logits, ids, weights, sms)


def route(router: Router, logits: Tensor, ids: Tensor, weights: Tensor, sms: int | None) -> None:
    _route(*_flat_router(router), logits, ids, weights, sms)


@_writes("rows", "ends", "invalid_ids")
def sort(
    ids: Tensor, rows: Tensor, ends: Tensor, invalid_ids: Tensor | None, sms: int | None
) -> None:
    _native.sort(ids, rows, ends, invalid_ids, sms)


@_writes("out", "out_scales")
def _scatter(
    x: Tensor,
    x_scales: Tensor | None,
    rows: Tensor,
    out: Tensor,
    out_scales: Tensor | None,
    sms: int | None,
) -> None:
    _native.scatter(joined(x, x_scales), rows, joined(out, out_scales), sms)


def scatter(x: Operand, rows: Tensor, out: Operand, sms: int | None) -> None:
    _scatter(*pair(x), rows, *pair(out), sms)


@_writes("out")
def _combine(
    sorted: Tensor,
    rows: Tensor,
    weights: Tensor | None,
    shared: Tensor | None,
    out: Tensor,
    out_scale: Tensor | None,
    sms: int | None,
) -> None:
    _native.combine(sorted, rows, weights, shared, joined(out, out_scale), sms)


def combine(
    sorted: Tensor,
    rows: Tensor,
    weights: Tensor | None,
    shared: Tensor | None,
    out: Operand,
    sms: int | None,
) -> None:
    _combine(sorted, rows, weights, shared, *pair(out), sms)


@_writes("out", "out_scales", "workspace")
def _mlp(
    weights: Tensors,
    packing: Sequence[int],
    activation: str,
    constants: Sequence[float],
    x: Tensor,
    x_scales: Tensor | None,
    counts: Tensor | None,
    expected_rows: int | None,
    out: Tensor,
    out_scales: Tensor | None,
    workspace: Tensor | None,
    sms: int | None,
    batch_invariant: bool,
) -> None:
    mlp = mlp_of(weights, packing, activation, constants)
    workspace = new_workspace(x, mlp.workspace_bytes) if workspace is None else workspace
    rows, result, options = joined(x, x_scales), joined(out, out_scales), (sms, batch_invariant)
    if counts is None:
        _native.mlp(mlp, rows, result, workspace, options)
    else:
        _native.masked_mlp(mlp, rows, (counts, expected_rows), result, workspace, options)


def mlp(mlp: Mlp, x: Operand, out: Operand, workspace: Tensor | None, options: Options) -> None:
    _mlp(*flat_mlp(mlp), *pair(x), None, None, *pair(out), workspace, *options)


def masked_mlp(
    mlp: Mlp,
    x: Operand,
    groups: tuple[Tensor, int | None],
    out: Operand,
    workspace: Tensor | None,
    options: Options,
) -> None:
    _mlp(*flat_mlp(mlp), *pair(x), *groups, *pair(out), workspace, *options)


@_writes("order", "masked", "received", "invalid_ids", "out", "workspace")
def _layer(
    experts: Tensors,
    packing: Sequence[int],
    activation: str,
    constants: Sequence[float],
    shared: Tensors,
    shared_packing: Sequence[int],
    shared_activation: str,
    shared_constants: Sequence[float],
    part_of: Sequence[int],
    exchange: int,
    order: Tensor | None,
    expert_map: Tensor | None,
    masked: Tensor | None,
    received: Tensor | None,
    gate_or_ids: Tensor,
    bias_or_weights: Tensor | None,
    invalid_ids: Tensor | None,
    router_bias: Tensor | None,
    scoring: str,
    counts: Sequence[int],
    scale: float,
    x: Tensor,
    x_scales: Tensor | None,
    is_weighted: bool,
    routed_scale: float,
    out: Tensor,
    out_scale: Tensor | None,
    workspace: Tensor | None,
    sms: int | None,
    batch_invariant: bool,
) -> None:
    parts = (
        mlp_of(experts, packing, activation, constants),
        mlp_of(shared, shared_packing, shared_activation, shared_constants) if shared else None,
        (part_of[0], part_of[1]) if part_of else None,
        (None if order is None else linked[exchange]._native, (expert_map, masked, received)),
    )
    routing: Any = gate_or_ids, bias_or_weights, invalid_ids
    if scoring:
        routing = routing[:2], _router_of(router_bias, scoring, counts, scale)
    if workspace is None:
        top_k = counts[0] if scoring else gate_or_ids.shape[-1]
        workspace = new_workspace(x, lambda tokens: _native.workspace_bytes(parts, tokens, top_k))
    _native.layer(
        parts,
        joined(x, x_scales),
        routing,
        (is_weighted, routed_scale),
        joined(out, out_scale),
        workspace,
        (sms, batch_invariant),
    )


def layer(
    parts: Any,
    x: Operand,
    routing: Any,
    weighting: tuple[bool, float],
    out: Operand,
    workspace: Tensor | None,
    options: Options,
    link: Link | None,
) -> None:
    experts, shared, part_of, spread = parts
    over_ranks = *((0, None) if link is None else link), *spread[1]
    if len(routing) == 2:
        routing = *routing[0], None, *_flat_router(routing[1])
    else:
        routing = *routing, None, "", [], 1.0
    _layer(
        *flat_mlp(experts),
        *flat_mlp(shared),
        list(part_of or ()),
        *over_ranks,
        *routing,
        *pair(x),
        *weighting,
        *pair(out),
        workspace,
        *options,
    )


# ---- Collectives


@_writes("order", "out")
def collective(
    name: str, number: int, order: Tensor, input: Tensor | None, out: Tensor, dtype: str | None
) -> None:
    """Without `input` it works in place."""
    linked[number]._launch(name, out if input is None else input, out, dtype)


@_writes("order")
def barrier(number: int, order: Tensor) -> None:
    linked[number]._native.barrier(order)
