"""Makes a backward pass fail with its reason, where it would silently leave out a gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

_REASON = "Warpsmith is for inference, and has no backward pass"


def _raise_each_version(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)


# Every call comes through here, and the public wrapper would double its cost.
raise_versions: Callable[[Sequence[Tensor]], None] = (
    torch._C._increment_version if torch.__version__ >= "2.5" else _raise_each_version
)


# An op, so that torch.compile can trace a backward pass that may never run.
@torch.library.custom_op("warpsmith::no_backward", mutates_args=())  # type: ignore[untyped-decorator]
def _refuse(gradient: Tensor) -> Tensor:
    raise NotImplementedError(_REASON)


_refuse.register_fake(lambda gradient: gradient.new_empty((), dtype=torch.float32))


class _Copy(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, result: Tensor, *sources: Tensor) -> Tensor:
        context.sources = [(source.shape, source.dtype) for source in sources]
        return result.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refusal = _refuse(gradient)
        return None, *[refusal.to(dtype).expand(shape) for shape, dtype in context.sources]


class _InPlace(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, result: Tensor, *sources: Tensor) -> Tensor:
        context.mark_dirty(result)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> None:
        raise NotImplementedError(_REASON)


def _wanting(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [it for it in tensors if it is not None and it.requires_grad and is_grad_enabled()]


def without_backward(compute: Callable[[], Tensor], *sources: Tensor | None) -> Tensor:
    """The result of `compute()`, which depends on `sources`."""
    with torch.no_grad():
        result = compute()
    wanting = _wanting(sources)
    return _Copy.apply(result, *wanting) if wanting else result


def forbid_backward(outputs: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """For tensors that a kernel writes, perhaps later on the device. They are not touched."""
    wanting = _wanting(sources)
    for output in outputs:
        # Autograd refuses to mark some kinds of view, and a view follows its base.
        whole = output if output._base is None else output._base
        if not output.is_floating_point() or whole.is_inference():
            continue
        leaves = [it for it in (output, whole) if it.is_leaf and it.requires_grad]
        if leaves:
            _forbid_until_rewritten(leaves[0])
        else:
            _InPlace.apply(whole, *[it for it in wanting if it is not whole])


def _forbid_until_rewritten(leaf: Tensor) -> None:
    """A leaf cannot be given a history."""
    version, counter = leaf._version, leaf.detach()

    def refuse(gradient: Tensor) -> None:
        if counter._version == version:
            raise NotImplementedError(f"{_REASON}; write to a leaf under torch.no_grad()")

    if hook := vars(leaf).get("_warpsmith_hook"):
        hook.remove()
    vars(leaf)["_warpsmith_hook"] = leaf.register_hook(refuse)


def forbid_traced_backward(
    write: Callable[[], None], outputs: Sequence[Tensor | None], sources: Sequence[Tensor | None]
) -> None:
    """The same under torch.compile, which can mark a tensor only by writing to it."""
    wanting = _wanting(sources)
    if not wanting:
        return write()
    with torch.no_grad():
        write()
    for output in outputs:
        if output is not None and output.is_floating_point():
            output.copy_(_Copy.apply(output.detach(), *wanting))
    return None
