"""Lets a PyTorch op, which takes only tensors and numbers, find an object of several ranks."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

if TYPE_CHECKING:
    from torch import Tensor


class Link(NamedTuple):
    """An object's ops all claim to write `order`, so that no compiler moves or drops one."""

    number: int
    order: Tensor


linked: WeakValueDictionary[int, Any] = WeakValueDictionary()
_numbers = itertools.count(2)


def link(owner: object, like: Tensor) -> Link:
    number = next(_numbers)
    linked[number] = owner
    return Link(number, like.new_empty(1))
