"""The call of a user's kernel under torch.compile.

An op cannot take a function. So a grid that is one is worked out while the call is traced, for each
configuration that the autotuner may choose.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _native
from ._flat import Written
from ._links import TracedPeers
from ._ops import as_op

if TYPE_CHECKING:
    from ._kernel import Extents, Grid, Kernel

Pairs = Sequence[tuple[str, Any]]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _dtype_name(dtype: torch.dtype) -> str:
    return _native.dtype_name(str(dtype))


def _run(native: _native.Kernel, grids: Sequence[tuple[Pairs, Extents]], named: Pairs) -> None:
    def grid(chosen: Mapping[str, Any]) -> Extents:
        return next(it for tuned, it in grids if all(chosen[name] == own for name, own in tuned))

    native.launch(grid if len(grids) > 1 else grids[0][1], **dict(named))


_launch = as_op("kernel", _run, writes=[])


def _parameters(outline: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """As the native call would work them out, but for the autotuner's."""
    parameters, settings = dict(outline["defaults"]), dict(given)
    for name, _, dtype, extents in outline["arguments"]:
        value = settings.pop(name, None)
        tensor = value.tensor if isinstance(value, TracedPeers) else value
        if isinstance(tensor, Tensor):
            if dtype is not None:
                parameters[dtype] = _dtype_name(tensor.dtype)
            for extent, size in zip(extents, tensor.shape):  # noqa: B905
                if extent is not None:
                    parameters[extent] = size
    for name, value in settings.items():
        parameters[name] = _dtype_name(value) if isinstance(value, torch.dtype) else value
    return parameters


def launch(kernel: Kernel, grid: Grid, /, *positional: Any, **named: Any) -> None:
    outline = kernel._outline
    names = [name for name, *_ in outline["arguments"]]
    if len(positional) > len(names) or any(name in named for name in names[: len(positional)]):
        raise TypeError(f"the kernel's arguments are {', '.join(names)}, each once")
    given = {**{names[place]: value for place, value in enumerate(positional)}, **named}

    grids: list[tuple[Pairs, Extents]]
    if callable(grid):
        parameters, configurations = _parameters(outline, given), outline["configurations"] or [{}]
        if any(name in given for name in configurations[0]):
            configurations = [{}]
        grids = [(list(it.items()), grid({**parameters, **it})) for it in configurations]
    else:
        grids = [([], grid)]
    written = [name for name, is_written, *_ in outline["arguments"] if is_written]
    pairs = [(name, Written(it) if name in written else it) for name, it in given.items()]
    _launch(kernel._held, grids, pairs)
