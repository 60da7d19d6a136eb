"""Starting the ranks of a script."""

import os
import random
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from warpsmith.compat._upstream import DEEP_EP


@dataclass
class _Process:
    """Where this process stands among those that a script has spawned."""

    index_on_machine: int = 0

    @staticmethod
    def take_gpu(index: int, processes: int, rank: int) -> bool:
        """Says whether there is one. With too few, processes share them."""
        count = torch.cuda.device_count()
        if count == 0:
            return False
        if count < processes:
            # NCCL lets ranks share a GPU only if it takes them for different machines.
            loopback = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
            os.environ.update(loopback | dict(os.environ), NCCL_HOSTID=f"warpsmith-{rank}")
        torch.cuda.set_device(index % count)
        return True


_process = _Process()
_RENDEZVOUS = {"WORLD_SIZE": "1", "RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "8361"}


def init_dist(local_rank: int, num_local_ranks: int, seed: int = 0) -> tuple[int, int, Any]:
    """Gives the rank, the group's size and the group. WORLD_SIZE and RANK count machines.

    The scripts count on bfloat16 and the GPU being PyTorch's defaults afterwards.
    """
    machines, machine, host, port = (os.environ.get(*item) for item in _RENDEZVOUS.items())
    ranks = range(int(machines) * num_local_ranks)
    rank = ranks[int(machine) * num_local_ranks + local_rank]
    _process.index_on_machine = local_rank
    has_gpu = _process.take_gpu(local_rank, num_local_ranks, rank)
    backend, device = ("nccl", "cuda") if has_gpu else ("gloo", None)
    dist.init_process_group(backend, f"tcp://{host}:{port}", world_size=len(ranks), rank=rank)
    for set_seed in (random.seed, torch.manual_seed):
        set_seed(seed + rank)
    torch.set_default_device(device)
    torch.set_default_dtype(torch.bfloat16)
    return rank, len(ranks), dist.group.WORLD


def dist_print(s: str = "", once_in_node: bool = False) -> None:
    """All ranks call this, as it ends in a barrier."""
    is_silent = once_in_node and _process.index_on_machine > 0
    print("" if is_silent else f"{s}\n", end="", flush=True)
    dist.barrier()


def __getattr__(name: str) -> Any:
    return DEEP_EP.missing(f"utils.envs.{name}")
