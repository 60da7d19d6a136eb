"""Lets a PyTorch op, which takes only tensors and numbers, find one of the package's objects."""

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


class Held(NamedTuple):
    """An object whose calls need no order of their own, such as a kernel."""

    number: int


class TracedPeers(NamedTuple):
    """What `Group.peers` gives under torch.compile."""

    group: Link
    tensor: Tensor


linked: WeakValueDictionary[int, Any] = WeakValueDictionary()
_numbers = itertools.count(2)


def hold(owner: object) -> Held:
    number = next(_numbers)
    linked[number] = owner
    return Held(number)


def link(owner: object, like: Tensor) -> Link:
    return Link(hold(owner).number, like.new_empty(1))
