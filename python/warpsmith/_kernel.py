"""Your own kernels, and your own epilogues for the built-in GEMM."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from . import _native
from ._calls import is_compiling
from ._links import hold

Extents: TypeAlias = int | Sequence[int]
Grid: TypeAlias = Extents | Callable[[Mapping[str, Any]], Extents]


def _require_path(path: str | os.PathLike[str], owner: str) -> None:
    if isinstance(path, str) and "\n" in path:
        raise ValueError(f"path: must name a file; for a template's text use {owner}.from_source")


class Kernel:
    """A template, which is launched as `kernel[grid](x, y, n, BLOCK=256)`. Make it once.

    `grid` is the blocks along one to three axes, or a function from the parameters to them.
    Arguments go by position or by name, and parameters by name. Dtypes and extents come from the
    tensors. The kernel runs on their device's current stream, and torch.compile can trace the call.

    Args:
        path: The template's file. Its includes are looked up beside it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        _require_path(path, "Kernel")
        self._adopt(_native.Kernel.open(path))

    @classmethod
    def from_source(cls, source: str) -> Kernel:
        """The same from a template's text, which can include no file of yours."""
        kernel = cls.__new__(cls)
        kernel._adopt(_native.Kernel.from_source(source))
        return kernel

    def _adopt(self, native: _native.Kernel) -> None:
        self._native, self._held, self._outline = native, hold(self), json.loads(native.outline())

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        # Every call comes through here, so `is_compiling` is spelt out.
        if "torch" in sys.modules and sys.modules["torch"].compiler.is_compiling():
            from ._traced_kernel import launch

            return partial(launch, self, grid)
        return partial(self._native.launch, grid)

    def __call__(self, *arguments: object, **parameters: object) -> None:
        """Refuses a call that has no grid."""
        raise TypeError("a kernel needs its grid: call it as kernel[grid](...)")

    def __repr__(self) -> str:
        return repr(self._native)


class AppliedEpilogue(NamedTuple):
    """An `Epilogue` with its arguments and parameters."""

    epilogue: object
    positional: tuple[object, ...]
    named: tuple[tuple[str, object], ...]


class Epilogue:
    """A template that finishes a GEMM's sums: `gemm(a, b, epilogue=RELU2(residual))`.

    It is called as a kernel is, but without a grid. Make it once, as its kernels stay loaded.

    Args:
        path: The template's file. Its includes are looked up beside it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        _require_path(path, "Epilogue")
        self._native, self._held = _native.Epilogue.open(path), hold(self)

    @classmethod
    def from_source(cls, source: str) -> Epilogue:
        """The same from a template's text, which can include no file of yours."""
        epilogue = cls.__new__(cls)
        epilogue._native, epilogue._held = _native.Epilogue.from_source(source), hold(epilogue)
        return epilogue

    def __call__(self, *arguments: object, **named: object) -> AppliedEpilogue:
        """What `gemm` takes as its `epilogue`."""
        own = self._held if is_compiling() else self._native
        return AppliedEpilogue(own, arguments, tuple(named.items()))

    def __repr__(self) -> str:
        return repr(self._native)
