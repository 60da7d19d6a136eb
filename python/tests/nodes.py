"""One process of a job on pretended nodes. Its results must be those of the same ranks on one."""

import os
import signal
import sys
import time
from functools import partial

import torch
import warpsmith
from throughput import LOCAL, Traffic
from warpsmith import engram, ep, moe

store, (rank, nodes, node_size) = sys.argv[1], map(int, sys.argv[2:])
ranks, node, has_gpu = nodes * node_size, rank // node_size, torch.cuda.is_available()
os.environ |= {"NCCL_HOSTID": f"node-{node}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
device = "cuda" if has_gpu else "cpu"
warpsmith.emulate(None if has_gpu else "sm_90a")
torch.manual_seed(rank)

EXPERTS, TOP_K, HIDDEN, TOKENS = 2 * ranks, 3, 1024 if has_gpu else 256, 64 if has_gpu else 5
SIZES = {"experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN, "max_tokens": TOKENS}
DEADLINE = 4 if has_gpu else 2
OWN_TOKENS = [TOKENS, 0, 3, 1][rank % 4]


def join(name, **settings):
    os.environ["WARPSMITH_NODE"] = str(name)
    return warpsmith.Group(device=device, **settings)


def refusal(call):
    try:
        call()
    except (warpsmith.Error, ValueError) as error:
        return str(error)
    raise AssertionError("it was not refused")


def settle(group):
    if has_gpu:
        torch.cuda.synchronize()
    group.check()


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=device)


def normal(*tensors):
    for tensor in tensors:
        tensor.copy_(torch.randn(tensor.shape))


def same_bits(got, expected):
    assert torch.equal(got.flatten().view(torch.uint8), expected.flatten().view(torch.uint8))


def within_rounding(got, expected):
    """Each node's sum and both results are rounded once, and none is much above the largest."""
    step = torch.finfo(got.dtype).eps * expected.float().abs().amax() if got.numel() else 0
    torch.testing.assert_close(got.float(), expected.float(), rtol=0, atol=2 * float(step))


def graph_of(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()
    return lambda: (graph.replay(), results)[1]


def compare(make, refill, checks):
    """`make(group)` gives a call. It runs on new data, eagerly and on a GPU also as a graph."""
    on_one, on_many = make(one), make(many)
    replays = [graph_of(on_many)] * 3 if has_gpu else []
    for call in [on_many, *replays]:
        refill()
        got, expected = call(), on_one()
        settle(many), settle(one)
        for check, *pair in zip(checks, got, expected, strict=True):
            check(*pair)


def collectives(dtype, count):
    x = empty(ranks, count, dtype=dtype)

    def make(group):
        ops = warpsmith.Collectives(group, dtype, scratch_bytes=2 << 20)

        def call():
            ops.barrier()
            summed = ops.all_reduce(x, out=torch.empty_like(x))
            return summed, ops.reduce_scatter(x), ops.all_gather(x[0])

        return call

    def refill():
        x.copy_(torch.randn(x.shape) * (1 if dtype.is_floating_point else 100))

    sums = within_rounding if dtype.is_floating_point else same_bits
    compare(make, refill, [sums, sums, same_bits])


def routing():
    x, weights = empty(OWN_TOKENS, HIDDEN), empty(OWN_TOKENS, TOP_K, dtype=torch.float32)
    ids = empty(OWN_TOKENS, TOP_K, dtype=torch.int64)

    def refill():
        normal(x, weights)
        ids.copy_(torch.randint(-1, EXPERTS, ids.shape))

    return x, ids, weights, refill


def exchange(cast, split):
    x, ids, weights, refill = routing()
    results = empty(2, ranks * TOKENS, HIDDEN)
    finish = (lambda pending: pending()) if split else (lambda result: result)

    def make(group):
        ops = ep.Exchange(group, **SIZES)
        assert ops.bytes == ep.Exchange.bytes_for(ranks, **SIZES, nodes=group.nodes)

        def call():
            got = finish(ops.dispatch(x, ids, cast=cast, split=split))
            out = finish(ops.combine(results, weights, got.handle, split=split))
            is_row = torch.arange(ranks * TOKENS, device=device) < got.counts[:, None]
            parts = [*got.rows] if cast else [got.rows, got.rows]
            parts = [it.float().where(is_row[..., None], 0).contiguous() for it in parts]
            return *parts, got.sources * is_row, got.counts, got.handle.runs, out

        return call

    compare(make, lambda: (refill(), normal(results)), [same_bits] * 5 + [within_rounding])


def high_throughput():
    exchange = ep.ThroughputExchange(many, experts=LOCAL * ranks, scratch_bytes=2 << 20)
    for traffic in (Traffic(ranks, 0), Traffic(ranks, 1, expand=True, alignment=4)):
        call, check = traffic.prepare(rank, device)
        check(*call(exchange))
        without_waits = partial(call, exchange, max_tokens=max(traffic.counts))
        check(*(graph_of(without_waits) if has_gpu else without_waits)())
        settle(many)


def layer(is_fp8):
    x, ids, weights, refill = routing()
    matrices = list((torch.randn(3, 2, HIDDEN, HIDDEN) / 16).bfloat16().to(device))
    if is_fp8:
        scales = torch.ones(2, HIDDEN // 128, HIDDEN // 128, device=device)
        matrices = [(it.to(torch.float8_e4m3fn), scales) for it in matrices]

    def make(group):
        ops = moe.Layer(moe.Mlp(*matrices), exchange=ep.Exchange(group, **SIZES, fused=is_fp8))
        return lambda: [ops(x, ids, weights)]

    compare(make, refill, [within_rounding])


def table(memory):
    rows, indices = torch.randn(50, 64).bfloat16().to(device), empty(9, 4, dtype=torch.int32)

    def make(group):
        ops = engram.Table(group, *rows.shape, dtype=rows.dtype, memory=memory)
        ops.write(rows)
        return lambda: [ops.fetch(indices), ops.issue(indices)()]

    compare(make, lambda: indices.copy_(torch.randint(-1, 50 * ranks, (9, 4))), [same_bits] * 2)


def outlive_a_node():
    """In an eager call, and on a GPU also in the replay of a graph."""
    x = torch.ones(1024, dtype=torch.bfloat16, device=device)
    groups = [join(node, deadline=DEADLINE) for _ in range(1 + has_gpu)]
    ops = [warpsmith.Collectives(group, x.dtype, scratch_bytes=2 << 20) for group in groups]
    calls = [lambda: ops[0].all_reduce(x)]
    calls += [graph_of(lambda: ops[1].all_reduce(x))] if has_gpu else []
    torch.distributed.barrier()
    if node == nodes - 1:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    for group, call in zip(groups, calls, strict=True):
        started = time.monotonic()
        call()
        try:
            settle(group)
        except warpsmith.RankError as error:
            assert time.monotonic() - started < 5 * DEADLINE + 10
            print(f"node {error.rank // node_size} is gone: {error}", flush=True)


assert "nodes must be equal" in refusal(lambda: join(min(rank, 1)))
if rank == 1:
    os.environ["WARPSMITH_NCCL"] = f"{store}-missing.so"
assert "ranks on several nodes need NCCL" in refusal(lambda: join(node))
os.environ.pop("WARPSMITH_NCCL", None)

one, many = join("the same"), join(node)
assert (one.nodes, many.nodes, many.rank, many.size) == (1, nodes, rank, ranks)
assert "on one node" in refusal(lambda: warpsmith.Collectives(many, (), algorithm="packet"))
assert "on one node" in refusal(lambda: warpsmith.Collectives(many, (), norm=True))
collectives(torch.bfloat16, 301)
exchange("fp8", split=True)
high_throughput()
layer(is_fp8=False)
table("host")
if has_gpu:
    collectives(torch.bfloat16, 300_001)
    for dtype in (torch.float8_e4m3fn, torch.int32):
        collectives(dtype, 3001)
    exchange(None, split=False)
    layer(is_fp8=True)
    table("gpu")
print("the same", flush=True)
outlive_a_node()
# An orderly end would wait for the ranks that are gone.
os._exit(0)
