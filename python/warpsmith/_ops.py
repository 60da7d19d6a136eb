"""The native functions as PyTorch ops, which is how torch.compile sees them.

The package's wrappers are traced, so it is they that allocate results. An op only writes, and its
fake implementation has nothing to do. Each function here takes what its namesake in `_native` does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _native
from ._allocate import new_workspace
from ._autograd import forbid_traced_backward
from ._flat import Flat, Written, nested


def as_op(name: str, run: Callable[..., None], writes: Sequence[int]) -> Callable[..., None]:
    """All ops have one schema. `writes` has the places of the arguments that `run` writes to."""

    def implementation(
        structure: str,
        read: Sequence[Tensor],
        written: Sequence[Tensor],
        integers: Sequence[int],
        reals: Sequence[float],
    ) -> None:
        run(*nested(structure, read=read, written=written, integers=integers, reals=reals))

    op = torch.library.custom_op(f"warpsmith::{name}", implementation, mutates_args=["written"])
    op.register_fake(lambda *arguments: None)

    def call(*arguments: Any) -> None:
        flat = Flat()
        marked = [Written(it) if place in writes else it for place, it in enumerate(arguments)]
        structure = flat.add(marked)
        forbid_traced_backward(
            lambda: op(structure, flat.read, flat.written, flat.integers, flat.reals),
            flat.results,
            flat.read + flat.results,
        )

    return call


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _takes_fnuz(name: str, device: torch.device) -> bool:
    return _native.takes_fnuz(name, torch.empty(0, device=device))


def takes_fnuz(name: str, tensor: Tensor) -> bool:
    return bool(_takes_fnuz(name, tensor.device))


def _workspace_of_mlp(mlp: Any, x: Any, given: Tensor | None) -> Tensor:
    """Only the native module knows a workspace's size, so a traced call leaves it to the op."""
    if given is not None:
        return given
    return new_workspace(x, lambda tokens: _native.mlp_workspace_bytes(mlp, tokens))


def _mlp(mlp: Any, x: Any, out: Any, workspace: Any, options: Any) -> None:
    _native.mlp(mlp, x, out, _workspace_of_mlp(mlp, x, workspace), options)


def _masked_mlp(mlp: Any, x: Any, groups: Any, out: Any, workspace: Any, options: Any) -> None:
    _native.masked_mlp(mlp, x, groups, out, _workspace_of_mlp(mlp, x, workspace), options)


def _run_layer(
    parts: Any, x: Any, routing: Any, weighting: Any, out: Any, workspace: Any, options: Any
) -> None:
    *weights, (exchange, tensors) = parts
    parts = *weights, (None if exchange is None else exchange._native, tensors)
    if workspace is None:
        top_k = routing[3].top_k if routing[0] == "gate" else routing[1].shape[-1]
        workspace = new_workspace(x, lambda tokens: _native.workspace_bytes(parts, tokens, top_k))
    _native.layer(parts, x, routing, weighting, out, workspace, options)


def layer(parts: Any, x: Any, routing: Any, *others: Any, link: Any) -> None:
    """Its counters lie among what it reads."""
    *weights, (_, (expert_map, masked, received)) = parts
    spread = link, (expert_map, Written(masked), Written(received))
    if routing[0] == "given":
        routing = *routing[:3], Written(routing[3])
    _layer((*weights, spread), x, routing, *others)


def _collective(name: str, owner: Any, input: Any, out: Tensor, dtype: str | None) -> None:
    """Without `input` it works in place."""
    owner._launch(name, out if input is None else input, out, dtype)


def _all_reduce_norm(owner: Any, input: Any, residual: Tensor, norm: Any, out: Any) -> None:
    owner._native.all_reduce_norm(out if input is None else input, residual, norm, out)


gemm = as_op("gemm", _native.gemm, writes=[2])
quantize = as_op("quantize", _native.quantize, writes=[1])
pack = as_op("pack", _native.pack, writes=[1])
to_fnuz = as_op("to_fnuz", _native.to_fnuz, writes=[1])
route = as_op("route", _native.route, writes=[3, 4])
sort = as_op("sort", _native.sort, writes=[1, 2, 3])
scatter = as_op("scatter", _native.scatter, writes=[2])
combine = as_op("combine", _native.combine, writes=[4])
mlp = as_op("mlp", _mlp, writes=[2, 3])
masked_mlp = as_op("masked_mlp", _masked_mlp, writes=[3, 4])
_layer = as_op("layer", _run_layer, writes=[4, 5])
collective = as_op("collective", _collective, writes=[3])
all_reduce_norm = as_op("all_reduce_norm", _all_reduce_norm, writes=[2, 4])
barrier = as_op("barrier", lambda owner: owner._native.barrier(owner._group._like), writes=[])
