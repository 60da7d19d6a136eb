"""Waiting for a call that runs on the buffer's own stream."""

from __future__ import annotations

import torch


class EventHandle:
    """An event on the current stream. The emulator has nothing to wait for."""

    def __init__(self) -> None:
        is_on_gpu = torch.cuda.is_available()
        self._event = torch.cuda.current_stream().record_event() if is_on_gpu else None

    def wait(self, stream: torch.cuda.Stream | None = None) -> None:
        if self._event is not None:
            self._event.wait(stream)

    def current_stream_wait(self) -> None:
        self.wait()


class EventOverlap:
    """An event, and the tensors that must live until it has been waited for."""

    def __init__(
        self,
        event: torch.cuda.Event | EventHandle | None = None,
        extra_tensors: object = None,
        *,
        is_done: bool = False,
    ) -> None:
        self.event, self.extra_tensors, self._is_done = event, extra_tensors, is_done

    def current_stream_wait(self, release_handle: bool = False) -> None:
        if self.event is None and not self._is_done:
            raise AssertionError("there is no event to wait for; pass async_finish=True")
        self._join()
        self.event = None if release_handle else self.event

    def finish(self) -> None:
        """Waits, unless that has been done or there is nothing to wait for."""
        if not self._is_done:
            self._join()

    def _join(self) -> None:
        if self.event is not None:
            self.event.wait()
            self._is_done, self.extra_tensors = True, None

    def __enter__(self) -> EventOverlap:
        return self

    def __exit__(self, *_: object) -> None:
        self._join()
