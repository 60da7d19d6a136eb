"""One process of a launcher's job. It sums and gathers, and then outlives a rank that dies."""

import os
import sys

import torch
import warpsmith

launcher, device = sys.argv[1], "cuda" if torch.cuda.is_available() else "cpu"
warpsmith.emulate(None if device == "cuda" else "sm_90a")
if launcher == "mpirun":
    from mpi4py import MPI

    everyone = MPI.COMM_WORLD
    pair = everyone.Split(everyone.Get_rank() // 2)
else:
    torch.distributed.init_process_group("gloo")
    everyone, pair = None, torch.distributed.new_group([0, 1])

group = warpsmith.Group(everyone, device=device, deadline=5)
collectives = warpsmith.Collectives(group, [torch.bfloat16], scratch_bytes=2 << 20)
terms = torch.randn(group.size, 3001, generator=torch.Generator().manual_seed(0)).bfloat16()
expected = sum(terms.float()).bfloat16()
x = group.zeros(3001, dtype=torch.bfloat16).copy_(terms[group.rank])
assert torch.equal(collectives.all_gather(x).cpu(), terms.flatten())
assert torch.equal(collectives.all_reduce(x).cpu(), expected)
group.check()

if launcher == "torchrun":
    if group.rank == 2:
        os._exit(0)
    collectives.all_reduce(x).cpu()
    try:
        group.check()
    except warpsmith.RankError as error:
        print(f"rank {error.rank} is gone", flush=True)
survivors = warpsmith.Group(pair, device=device)
ones = torch.ones(5, dtype=torch.bfloat16, device=device)
summed = warpsmith.Collectives(survivors, torch.bfloat16, scratch_bytes=2 << 20).all_reduce(ones)
assert summed.tolist() == [survivors.size] * 5
print("done", flush=True)
if launcher == "torchrun":
    # An orderly end would wait for the rank that is gone.
    os._exit(0)
