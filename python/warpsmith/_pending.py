"""The second half of a call."""

from __future__ import annotations

from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

    from . import _native

Result = TypeVar("Result")


class Pending(Generic[Result]):
    """Call it once to put the second half on the current stream, and to get the result.

    Attributes:
        result: The same tensors, which hold nothing until then.
    """

    def __init__(
        self, half: _native.Half | None, like: Tensor, result: Result, used: object
    ) -> None:
        # The tensors that the call `used` must not be freed before its second half.
        self._half, self._like, self._used, self.result = half, like, used, result

    def __call__(self) -> Result:
        if self._half is not None:
            self._half.finish(self._like)
        self._used = None
        return self.result
