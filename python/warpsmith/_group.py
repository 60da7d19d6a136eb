"""Ranks that work together, and the memory that they share."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _native
from ._calls import is_compiling
from ._links import TracedPeers, link
from ._torch import require_counts

if TYPE_CHECKING:
    import torch

Device: TypeAlias = "torch.device | str | int"


class Group:
    """One rank's part in a group of 1 to 256, with up to 16 on each node. Ranks may share a GPU.

    Whatever is made from a group, all its ranks make together and in the same order.

    Args:
        ranks: A torch.distributed process group, or an mpi4py communicator. It is used only
            while the group forms. Default: torch.distributed's default group.
        deadline: Seconds that a kernel waits for another rank, after which `check` raises.
        setup_deadline: Seconds that the host waits, during which others may be compiling.

    Attributes:
        rank: This rank's number, from zero.
        size: The number of ranks.
        nodes: The number of nodes. Each has the same number of consecutive ranks.
        device: This rank's device.
        max_blocks: The most blocks of a `Kernel` that waits for other ranks.
    """

    def __init__(
        self,
        ranks: Any = None,
        *,
        device: Device = "cuda",
        deadline: float = 30.0,
        setup_deadline: float = 600.0,
    ) -> None:
        like = _empty(device)
        self._adopt(_native.Group(like, (deadline, setup_deadline), _all_gather(ranks)), like)

    @classmethod
    def of_threads(
        cls, devices: Sequence[Device], *, deadline: float = 30.0, setup_deadline: float = 600.0
    ) -> list[Group]:
        """A rank for each of `devices`, which may repeat. Give each a thread and a stream."""
        likes = [_empty(device) for device in devices]
        natives = _native.Group.of_threads(likes, (deadline, setup_deadline))
        groups = [cls.__new__(cls) for _ in likes]
        for group, native, like in zip(groups, natives, likes, strict=True):
            group._adopt(native, like)
        return groups

    def _adopt(self, native: _native.Group, like: torch.Tensor) -> None:
        self._native, self._like = native, like
        self.rank, self.size, self.nodes = native.rank_size_and_nodes()
        self.device, self.max_blocks = like.device, native.max_blocks()
        self._link = link(self, like)

    def check(self) -> None:
        """Raises the RankError that made a kernel give up, if one has.

        It does not wait for the device, so call it after waiting for results and before trusting
        them. Every op starts with it, but the replay of a graph does not.
        """
        self._native.check()

    def zeros(self, shape: int | Sequence[int], *, dtype: torch.dtype) -> torch.Tensor:
        """A symmetric tensor, whose copies on the ranks of this node ops can reach directly.

        It takes whole pages, of 2 MiB on NVIDIA GPUs, and freeing it waits for the device. So make
        a few large ones at the start, and use parts of them.
        """
        extents = [shape] if isinstance(shape, int) else list(shape)
        for extent in extents:
            require_counts(0, shape=extent)
        size = min(math.prod(extents) * dtype.itemsize, 1 << 62)
        memory = self._native.zeros(self._like, size, str(dtype), str(extents))
        return lend(memory, memory.address, extents, dtype, self.device)

    def peers(self, tensor: torch.Tensor) -> object:
        """A tensor of `zeros`, or a part of one, as the `Peers` argument of a `Kernel`."""
        if is_compiling():
            return TracedPeers(self._link, tensor)
        return _native.Peers(self._native, tensor)

    def __repr__(self) -> str:
        return f"Group(rank {self.rank} of {self.size} on {self.device})"


def require_group(group: Group) -> Group:
    if not isinstance(group, Group):
        raise TypeError(f"group: must be a warpsmith.Group, not {type(group).__name__}")
    return group


def lend(
    owner: object, address: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """A tensor in the pages of `owner`, which lives as long as any part of the tensor does."""
    import torch

    size = math.prod(shape) * dtype.itemsize
    lent = max(size, 16)
    if device.type == "cpu":
        array: Any = (ctypes.c_uint8 * lent).from_address(address)
        array.owner = owner
        whole = torch.frombuffer(array, dtype=torch.uint8)
    else:
        described = {"shape": (lent,), "typestr": "|u1", "data": (address, False), "version": 2}
        whole = torch.as_tensor(_Lender(owner, described), device=device)
    return whole[:size].view(dtype).view(shape)


class _Lender:
    def __init__(self, owner: object, described: dict[str, object]) -> None:
        self.owner, self.__cuda_array_interface__ = owner, described


def _empty(device: Device) -> torch.Tensor:
    import torch

    return torch.empty(0, device=device, dtype=torch.uint8)


def _all_gather(ranks: Any) -> Callable[[bytes], list[bytes]]:
    if hasattr(ranks, "Get_rank"):
        return lambda own: list(ranks.allgather(own))
    import torch.distributed as dist

    if ranks is not None and not isinstance(ranks, dist.ProcessGroup):
        kind = type(ranks).__name__
        raise TypeError(f"ranks: must be a process group or an mpi4py communicator, not {kind}")

    def all_gather(own: bytes) -> list[bytes]:
        gathered = [b""] * dist.get_world_size(ranks)
        dist.all_gather_object(gathered, own, ranks)
        return gathered

    return all_gather
