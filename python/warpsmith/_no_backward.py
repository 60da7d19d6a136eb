"""Makes a backward pass fail with its reason, where it would silently leave out a gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


# An op, so that torch.compile can trace a backward pass that may never run.
@torch.library.custom_op("warpsmith::no_backward", mutates_args=())  # type: ignore[untyped-decorator]
def _refuse(gradient: Tensor) -> Tensor:
    raise NotImplementedError("Warpsmith is for inference, and its MoE layer has no backward pass")


_refuse.register_fake(torch.empty_like)


class _Guard(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, result: Tensor, *sources: Tensor) -> Tensor:
        context.shapes = [source.shape for source in sources]
        return result.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refusal = _refuse(gradient).sum()
        return None, *[refusal.expand(shape) for shape in context.shapes]


def without_backward(compute: Callable[[], Tensor], *sources: Tensor | None) -> Tensor:
    """The result of `compute()`, which depends on `sources`."""
    with torch.no_grad():
        result = compute()
    wanting = [source for source in sources if source is not None and source.requires_grad]
    return _Guard.apply(result, *wanting) if wanting and torch.is_grad_enabled() else result
