"""What the stand-ins' buffers need of their ranks."""

from typing import Any

import torch

import warpsmith


def join(ranks: Any, deadline: float) -> warpsmith.Group:
    """On the current GPU, or on the emulator where there is none."""
    return warpsmith.Group(
        ranks, device="cuda" if torch.cuda.is_available() else "cpu", deadline=deadline
    )


def settle(group: warpsmith.Group) -> None:
    """Waits for the device, and raises what its kernels have to report."""
    if group.device.type == "cuda":
        torch.cuda.synchronize(group.device)
    group.check()


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
