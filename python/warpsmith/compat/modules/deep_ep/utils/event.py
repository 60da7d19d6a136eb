"""Waiting for a call that runs on the buffer's own stream."""

from __future__ import annotations

import torch


class EventOverlap:
    """An event, and the tensors that must live until it has been waited for."""

    def __init__(
        self,
        event: torch.cuda.Event | None = None,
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
