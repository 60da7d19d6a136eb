"""A buffer's own stream, on which its high-throughput calls take turns."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from warpsmith import ep

from .utils.event import EventOverlap

Result = TypeVar("Result")


def new_stream(device: torch.device) -> torch.cuda.Stream | None:
    """The emulator has none."""
    return torch.cuda.Stream(device) if device.type == "cuda" else None


def run_on(
    stream: torch.cuda.Stream | None,
    call: Callable[[], Result],
    used: object,
    previous_event: Any,
    is_async: bool,
) -> tuple[Result, EventOverlap]:
    """Runs `call`, which reads `used`, after the event or else after the caller's stream."""
    if stream is None:
        return call(), EventOverlap(is_done=is_async)
    caller = torch.cuda.current_stream(stream.device)
    event = getattr(previous_event, "event", previous_event)
    (caller.record_event() if event is None else event).wait(stream)
    with torch.cuda.stream(stream):
        result = call()
    # Otherwise the allocator would hand out their memory while the other stream still uses it.
    for tensor in tensors_in(result):
        tensor.record_stream(caller)
    for tensor in tensors_in(used) if is_async else ():
        tensor.record_stream(stream)
    done = stream.record_event()
    if not is_async:
        done.wait(caller)
    return result, EventOverlap(done if is_async else None)


def tensors_in(nested: object) -> Iterator[Tensor]:
    if isinstance(nested, Tensor):
        yield nested
    elif isinstance(nested, ep.Layout):
        yield from tensors_in(tuple(vars(nested).values()))
    elif isinstance(nested, tuple):
        for item in nested:
            yield from tensors_in(item)
