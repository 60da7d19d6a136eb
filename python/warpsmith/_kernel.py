"""Your own kernels."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from . import _native

Extents: TypeAlias = int | Sequence[int]
Grid: TypeAlias = Extents | Callable[[Mapping[str, Any]], Extents]


class Kernel:
    """A template, which is launched as `kernel[grid](x, y, n, BLOCK=256)`. Make it once.

    `grid` is the blocks along one to three axes, or a function from the parameters to them.
    Arguments go by position or by name, and parameters by name. Dtypes and alignment come from the
    tensors. The kernel runs on their device's current stream.

    Args:
        path: The template's file. Its includes are looked up beside it, then among the built-ins.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if isinstance(path, str) and "\n" in path:
            raise ValueError("path: must name a file; for a template's text use Kernel.from_source")
        self._native = _native.Kernel.open(path)

    @classmethod
    def from_source(cls, source: str) -> Kernel:
        """The same from a template's text, which can include only the built-in headers."""
        kernel = cls.__new__(cls)
        kernel._native = _native.Kernel.from_source(source)
        return kernel

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        return partial(self._native.launch, grid)

    def __call__(self, *arguments: object, **parameters: object) -> None:
        """Refuses a call that has no grid."""
        raise TypeError("a kernel needs its grid: call it as kernel[grid](...)")

    def __repr__(self) -> str:
        return repr(self._native)
