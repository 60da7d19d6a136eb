"""Whether a problem is supported, asked without running it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from . import _native

if TYPE_CHECKING:
    import torch


def why_unsupported(call: Callable[[], object], target: str | torch.device = "cuda") -> str | None:
    """The reason that Warpsmith would refuse what `call` does, or None if it would not.

    Inside `call`, tensors may be on any device, "meta" too. Ops check their arguments as they would
    on the target, and compile and launch nothing. Groups of ranks cannot be imagined.

    Args:
        target: A name such as "gfx942", which needs no GPU; or a device that is here.
    """
    if not isinstance(target, str) or target.partition(":")[0] in ("cuda", "cpu"):
        import torch

        target = _native.target_of("target", torch.empty(0, device=target))
    before = _native.imagine(target)
    try:
        call()
    except ValueError as refusal:
        return str(refusal)
    finally:
        _native.imagine(before)
    return None
