"""One process of a launcher's job. It sums and gathers, and then outlives a rank that dies."""

import os
import sys

import torch
import warpsmith

launcher, has_gpu = sys.argv[1], torch.cuda.is_available()
device = "cuda" if has_gpu else "cpu"
warpsmith.emulate(None if has_gpu else "sm_90a")
if launcher == "mpirun":
    from mpi4py import MPI

    rank, world = MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size()
else:
    torch.distributed.init_process_group("gloo")
    rank, world = torch.distributed.get_rank(), torch.distributed.get_world_size()

SIZES = [size for size in (2, 3, 4, 8) if size <= world]
ALGORITHMS = ["allpair_packet", "packet", "rsag_zero_copy", "fullmesh"]
FP8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, "e4m3b15"]
DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.int32, torch.uint8, *FP8]
DTYPES = DTYPES if has_gpu else [torch.bfloat16]
SMALL = {"scratch_bytes": 2 << 20}


def first(size):
    """A communicator of the first ranks. All ranks call this."""
    if launcher == "mpirun":
        return MPI.COMM_WORLD.Split(rank < size)
    return torch.distributed.new_group(list(range(size)))


def terms_and_sum(size, dtype):
    values = torch.randn(size, 3001, generator=torch.Generator().manual_seed(size))
    if dtype == "e4m3b15":
        # Sixteenths add up exactly, and a code is the top of the fp16 but for its first bit.
        values = (values > 0) / 16
        return [(it.half().view(torch.int16) >> 7).byte() for it in (values, values.sum(0))]
    if not dtype.is_floating_point:
        terms = (100 * values).int().to(dtype)
        return terms, terms.sum(0).to(dtype)
    terms = values.to(dtype)
    return terms, sum(terms.float()[1:], terms[0].float()).to(dtype)


def bits(tensor):
    return tensor.cpu().flatten().view(torch.uint8)


def exercise(group):
    room = group.zeros(4 * 3001, dtype=torch.uint8)
    for algorithm in ALGORITHMS:
        collectives = warpsmith.Collectives(group, DTYPES, algorithm=algorithm, **SMALL)
        for dtype in DTYPES:
            terms, expected = terms_and_sum(group.size, dtype)
            x, named = terms[rank].to(device, copy=True), dtype if isinstance(dtype, str) else None
            symmetric = room[: x.nbytes].view(x.dtype).copy_(x)
            if algorithm == "fullmesh":
                assert torch.equal(bits(collectives.all_gather(x)), bits(terms))
            summed = symmetric if algorithm == "rsag_zero_copy" else x
            assert torch.equal(bits(collectives.all_reduce(summed, dtype=named)), bits(expected))
    group.check()


communicators = {size: first(size) for size in SIZES}
for size in SIZES:
    if rank < size:
        exercise(warpsmith.Group(communicators[size], device=device))

if launcher == "torchrun":
    group = warpsmith.Group(device=device, deadline=3)
    collectives = warpsmith.Collectives(group, (), **SMALL)
    if rank == world - 1:
        os._exit(0)
    collectives.barrier()
    torch.zeros(1, device=device).cpu()
    try:
        group.check()
    except warpsmith.RankError as error:
        print(f"rank {error.rank} is gone", flush=True)
    if rank < 2:
        exercise(warpsmith.Group(communicators[2], device=device))
print("done", flush=True)
if launcher == "torchrun":
    # An orderly end would wait for the rank that is gone.
    os._exit(0)
