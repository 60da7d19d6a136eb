"""A call's nested arguments as the plain lists that a PyTorch op can take, and back."""

from __future__ import annotations

import ast
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._activations import activation_of
from ._links import Held, Link, TracedPeers, linked
from ._router import Router
from ._weights import Packed, Quantized

_ROUTER_FIELDS = tuple(field.name for field in dataclasses.fields(Router))


class Written(NamedTuple):
    """Marks the tensors in `value` as results."""

    value: Any


class Flat:
    """The leaves of some arguments, in order and by kind."""

    def __init__(self) -> None:
        self.read: list[Tensor] = []
        self.written: list[Tensor] = []
        self.integers: list[int] = []
        self.reals: list[float] = []
        # Those of `written` that hold values, and do not just keep calls in order.
        self.results: list[Tensor] = []

    def add(self, value: Any, is_written: bool = False) -> str:
        """Takes the leaves of `value`, and gives its structure as a Python literal."""
        if isinstance(value, Tensor):
            (self.written if is_written else self.read).append(value)
            self.results += [value] if is_written else []
            return "['written']" if is_written else "['read']"
        if value is None or isinstance(value, (bool, str)):
            return repr(value)
        if isinstance(value, (int, torch.SymInt)):
            self.integers.append(value)
            return "['integers']"
        if isinstance(value, (float, torch.SymFloat)):
            self.reals.append(value)
            return "['reals']"
        if isinstance(value, Written):
            return self.add(value.value, True)
        if isinstance(value, Link):
            self.written.append(value.order)
            return f"['link', {self.add(value.number)}, ['written']]"
        if isinstance(value, torch.dtype):
            return repr(str(value))
        if isinstance(value, Held):
            return f"['held', {self.add(value.number)}]"
        if isinstance(value, TracedPeers):
            kind = "peers"
        elif isinstance(value, Router):
            kind, value = "router", [getattr(value, name) for name in _ROUTER_FIELDS]
        elif not isinstance(value, (tuple, list)):
            raise TypeError(f"a {type(value).__name__} cannot be passed under torch.compile")
        elif isinstance(value, Packed):
            kind = "packed"
        elif isinstance(value, Quantized):
            kind = "quantized"
        elif hasattr(value, "name"):
            kind, value = "activation", [value.name, *value]
        else:
            kind = "tuple"
        return f"['{kind}', {', '.join([self.add(item, is_written) for item in value])}]"


def nested(structure: str, **leaves: Sequence[Any]) -> Any:
    """The inverse of `Flat.add`. A link becomes the object that it stands for."""
    remaining = {kind: iter(values) for kind, values in leaves.items()}

    def build(node: Any) -> Any:
        if not isinstance(node, list):
            return node
        kind, *items = node[0], *map(build, node[1:])
        match kind:
            case "tuple":
                return tuple(items)
            case "packed":
                return Packed(*items)
            case "quantized":
                return Quantized(*items)
            case "activation":
                return activation_of(items[0], tuple(items[1:]))
            case "router":
                return Router(**dict(zip(_ROUTER_FIELDS, items, strict=True)))
            case "link":
                return linked[items[0]]
            case "held":
                return linked[items[0]]._native
            case "peers":
                return items[0].peers(items[1])
        return next(remaining[kind])

    return build(_parsed(structure))


_parsed = functools.lru_cache(maxsize=1024)(ast.literal_eval)
