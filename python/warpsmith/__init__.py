"""GPU kernels for mixture-of-experts inference, compiled at first use and cached by hash.

Every call takes PyTorch tensors, runs on their device's current stream, and can be captured in a
CUDA graph. A bad argument raises ValueError or TypeError before anything is launched. A backward
pass that reaches a result raises NotImplementedError.
"""

import os

# The native calls need `_dlpack`. If one imported it, a fork could leave it half imported.
from . import _activations, _dlpack, _native, engram, ep, formats, moe, mxfp4  # noqa: F401
from ._activations import *  # noqa: F403
from ._collectives import Collectives
from ._gemm import gemm, pack, quantize, to_fnuz
from ._group import Group
from ._kernel import Epilogue, Kernel
from ._native import Error, RankError, __version__
from ._preload import Stats, preload, stats
from ._support import why_unsupported

__all__ = [
    "Collectives",
    "Epilogue",
    "Error",
    "Group",
    "Kernel",
    "RankError",
    "Stats",
    "__version__",
    "emulate",
    "engram",
    "ep",
    "formats",
    "gemm",
    "moe",
    "mxfp4",
    "pack",
    "preload",
    "quantize",
    "register_transformers",
    "stats",
    "to_fnuz",
    "why_unsupported",
]
__all__ += _activations.__all__

os.register_at_fork(
    before=_native.before_fork,
    after_in_parent=_native.after_fork,
    after_in_child=_native.after_fork,
)


def emulate(target: str | None) -> None:
    """Runs later calls on CPU tensors in the emulator, as on `target`, such as "gfx942".

    It is for testing, not for speed. With None, which is the default, CPU tensors are refused.
    """
    _native.emulate(target)


def register_transformers() -> None:
    """Lets transformers' models take `experts_implementation="warpsmith"`."""
    from ._transformers import register

    register()
