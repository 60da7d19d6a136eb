"""Users' kernels that wait for other ranks."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import warpsmith
from language import EXAMPLES, kernel

RING = kernel(
    "inbox: Peers<int32>[BLOCKS, 64]; count: Peers<int32>[1]",
    """const auto i = arange<64>();
    const int next = (inbox.rank + 1) % inbox.ranks;
    const int previous = (inbox.rank + inbox.ranks - 1) % inbox.ranks;
    const auto own = load(inbox(program_id(), i));
    barrier(inbox);
    store(inbox.of(next)(program_id(), i), own + inbox.rank + i);
    store(inbox.of(inbox.ranks)(program_id(), i), -1);
    atomic_add(count.of(0)(0), 1);
    signal(inbox, next, program_id() + 7);
    wait(inbox, previous, program_id() + 7);""",
)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_ring_passes_values_on_call_after_call(torch, vendor, on_ranks, ranks):
    def body(group):
        inbox, count = (group.zeros(it, dtype=torch.int32) for it in [(2, 64), 1])
        for _ in range(2 * ranks):
            RING[2](group.peers(inbox), group.peers(count))
        return inbox, count

    results = on_ranks(ranks, body)
    expected = 2 * (sum(range(ranks)) + ranks * torch.arange(64))
    assert all(inbox.eq(expected).all() for inbox, _ in results)
    assert results[0][1].item() == 4 * ranks * ranks


def test_the_fused_all_reduce_replays_in_graphs(torch, gpu):
    reduce = warpsmith.Kernel(EXAMPLES / "tutorial/all_reduce_norm.cu")
    weight, outs = torch.randn(7168).bfloat16(), torch.empty(4, 100, 7168).bfloat16()
    groups = warpsmith.Group.of_threads(["cuda"] * 4)
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda it: it.zeros((100, 7168), dtype=torch.bfloat16), groups))
    graphs, streams = (
        [torch.cuda.CUDAGraph() for _ in groups],
        [torch.cuda.Stream() for _ in groups],
    )
    for group, graph, x, out in zip(groups, graphs, parts, outs, strict=True):
        with torch.cuda.graph(graph):
            reduce[group.max_blocks](group.peers(x), weight, out, 1e-6)
    for _ in range(20):
        total = sum(x.normal_().float() for x in parts)
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        expected = torch.nn.functional.rms_norm(total, [7168], weight.float(), 1e-6)
        torch.testing.assert_close(outs, expected.bfloat16().expand_as(outs))


@pytest.mark.parametrize(
    ("peer", "message"), [(1, "rank 1 kept rank 0 waiting"), (2, "rank 0 named a rank or a slot")]
)
def test_a_wait_in_vain_fails_the_group(torch, vendor, peer, message):
    waits = kernel(
        "x: Peers<int32>[2]; peer: int32",
        "store(x(0), 1 + wait(x, peer)); store(x(1), 1 + barrier(x));",
    )
    groups = warpsmith.Group.of_threads([torch.empty(0).device] * 2, deadline=0.2)
    with ThreadPoolExecutor(2) as pool:
        x, _ = pool.map(lambda it: it.zeros(2, dtype=torch.int32), groups)
    with pytest.raises(ValueError, match="^grid: may have .* max_blocks"):
        waits[groups[0].max_blocks + 1](groups[0].peers(x), peer)
    waits[1](groups[0].peers(x), peer)
    assert x.tolist() == [1, 1]
    with pytest.raises(warpsmith.RankError, match=message):
        groups[0].check()
