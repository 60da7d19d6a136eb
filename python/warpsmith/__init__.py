"""GPU kernels for mixture-of-experts inference, compiled at first use and cached by hash.

Every call takes PyTorch tensors, runs on their device's current stream, and can be captured in a
CUDA graph. A bad argument raises ValueError or TypeError before anything is launched. There is no
backward pass.
"""

from . import _native, engram, ep, moe, mxfp4
from ._collectives import Collectives
from ._gemm import ClampedSilu, LimitedSilu, gemm, pack, quantize, to_fnuz
from ._group import Group
from ._kernels import Stats, preload, stats
from ._native import Error, RankError, __version__

__all__ = [
    "ClampedSilu",
    "Collectives",
    "Error",
    "Group",
    "LimitedSilu",
    "RankError",
    "Stats",
    "__version__",
    "emulate",
    "engram",
    "ep",
    "gemm",
    "moe",
    "mxfp4",
    "pack",
    "preload",
    "quantize",
    "stats",
    "to_fnuz",
]


def emulate(target: str | None) -> None:
    """Runs later calls on CPU tensors in the emulator, as on `target`, such as "gfx942".

    It is for testing, not for speed. With None, which is the default, CPU tensors are refused.
    """
    _native.emulate(target)
