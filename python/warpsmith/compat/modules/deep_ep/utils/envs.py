"""Starting the ranks of a script."""

import os
import random
from typing import Any

import torch
import torch.distributed as dist
from warpsmith.compat._upstream import DEEP_EP

_local_rank = 0


def init_dist(local_rank: int, num_local_ranks: int, seed: int = 0) -> tuple[int, int, Any]:
    """Joins the others, where WORLD_SIZE and RANK count machines. Ranks share GPUs if they must."""
    global _local_rank
    _local_rank, gpus = local_rank, torch.cuda.device_count()
    size = int(os.environ.get("WORLD_SIZE", 1)) * num_local_ranks
    rank = int(os.environ.get("RANK", 0)) * num_local_ranks + local_rank
    if 0 < gpus < num_local_ranks:
        # NCCL lets ranks share a GPU only if it takes them for different machines.
        os.environ["NCCL_HOSTID"] = f"warpsmith-{rank}"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
    if gpus:
        torch.cuda.set_device(local_rank % gpus)
    host, port = os.environ.get("MASTER_ADDR", "127.0.0.1"), os.environ.get("MASTER_PORT", 8361)
    dist.init_process_group(
        "nccl" if gpus else "gloo", f"tcp://{host}:{port}", world_size=size, rank=rank
    )
    torch.set_default_dtype(torch.bfloat16)
    torch.set_default_device("cuda" if gpus else None)
    torch.manual_seed(seed + rank)
    random.seed(seed + rank)
    return rank, size, dist.group.WORLD


def dist_print(s: str = "", once_in_node: bool = False) -> None:
    """Prints, and then waits for all ranks."""
    if _local_rank == 0 or not once_in_node:
        print(s, flush=True)
    dist.barrier()


def __getattr__(name: str) -> Any:
    return DEEP_EP.missing(f"utils.envs.{name}")
