import pytest
import warpsmith
from warpsmith import ep, moe

SMALL = {"scratch_bytes": 2 << 20}


@pytest.fixture
def alone(torch):
    return ep.ThroughputExchange(warpsmith.Group.of_threads([torch.empty(0).device])[0], experts=4)


@pytest.mark.parametrize("ranks", [2, *(pytest.param(it, marks=pytest.mark.slow) for it in (4, 8))])
def test_rows_counts_and_sums_match_pytorch(torch, on_ranks, ranks):
    from throughput import LOCAL, TOKENS, Traffic

    device = torch.empty(0).device
    with torch.device("cpu"):
        traffic = [Traffic(ranks, 0), Traffic(ranks, 1, expand=True, alignment=4)]
        work = [[it.prepare(rank, device) for it in traffic] for rank in range(ranks)]

    def rank(group):
        exchange = ep.ThroughputExchange(group, experts=LOCAL * ranks, **SMALL)
        limits = [{}, {"max_tokens": TOKENS}]
        return [(check, call(exchange, **it)) for call, check in work[group.rank] for it in limits]

    outcomes = on_ranks(ranks, rank)
    with torch.device("cpu"):
        for check, results in sum(outcomes, []):
            check(*results)


def test_a_layout_serves_tokens_of_any_type_and_several_combines(torch, alone):
    ids = torch.tensor([[3, 0], [-1, 7], [0, 0]], dtype=torch.int32)
    layout = alone.layout(ids, expand=True, alignment=2)
    assert (layout.rows, layout.host_counts, layout.ends.tolist()) == (
        6,
        [3, 0, 0, 1],
        [3, 4, 4, 5],
    )
    codes, scales = torch.randint(256, (3, 48), dtype=torch.uint8), torch.randn(5, 3).T
    rows, got_scales = alone.dispatch((codes, scales), layout).rows
    assert layout.row_index().tolist() == [[[4, 0], [-1, -1], [1, 2]]]
    for got, sent in [(rows, codes), (got_scales, scales)]:
        assert torch.equal(got[[0, 1, 2, 4]], sent[[0, 2, 2, 0]])
    for hidden in (8, 1032):
        results, bias = torch.arange(6.0)[:, None].repeat(1, hidden), torch.ones(3, hidden)
        sums = alone.combine(results.bfloat16(), layout, bias=bias.bfloat16())
        assert torch.equal(sums.float(), torch.tensor([[5], [1], [4]]) * bias)


def test_a_local_layer_between_the_two_gives_the_whole_one(torch, alone, fp8, calc_diff):
    layer = moe.Layer(moe.Mlp(*[fp8.quantize(it) for it in torch.randn(3, 4, 128, 128) / 16]))
    x, ids, weights = torch.randn(5, 128).bfloat16(), torch.randint(-1, 4, (5, 2)), torch.rand(5, 2)
    layout = alone.layout(ids)
    got = alone.dispatch(warpsmith.quantize(x), layout, weights)
    assert calc_diff(alone.combine(layer(*got), layout), layer(x, ids, weights)) < 1e-5


def test_a_graph_replays_with_new_routing(gpu, torch, alone):
    x, ids = torch.randn(9, 64).bfloat16(), torch.zeros(9, 2, dtype=torch.int64)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(ValueError, match="^max_tokens: must be given"):
            alone.layout(ids)
        layout = alone.layout(ids, expand=True, max_tokens=16)
        out = alone.combine(alone.dispatch(x, layout).rows, layout)
    for _ in range(20):
        ids.random_(-1, 4)
        graph.replay()
        assert torch.equal(out, x * (ids >= 0).sum(1, keepdim=True))


def test_bad_arguments_are_refused_by_name(torch, alone):
    x, ids = torch.ones(3, 64).bfloat16(), torch.zeros(3, 2, dtype=torch.int32)
    fresh, layout = alone.layout(ids), alone.layout(ids)
    rows = alone.dispatch(x, layout).rows
    for call, start in [
        (lambda: ep.ThroughputExchange(alone.group, experts=1025), "experts: "),
        (lambda: ep.ThroughputExchange(alone.group, experts=4, dtype="fp32"), "dtype: must be"),
        (lambda: ep.ThroughputExchange(alone.group, experts=4, scratch_bytes=9), "scratch_bytes: "),
        (lambda: alone.layout(ids[0]), "ids: must be"),
        (lambda: alone.layout(ids.float()), "ids: must be int32"),
        (lambda: alone.layout(ids.repeat(1, 17)), "ids: "),
        (lambda: alone.layout(ids, alignment=0), "alignment: must be"),
        (lambda: alone.layout(ids, capacity=4), "capacity: needs max_tokens"),
        (lambda: alone.dispatch(x, ids), "layout: must be an ep.Layout"),
        (lambda: alone.dispatch(x[:2], layout), "x: must have the shape"),
        (lambda: alone.dispatch(x[:, :4], layout), "x: must have rows of a multiple of 16"),
        (lambda: alone.dispatch(x.repeat(1, 70_000), layout), "x: has rows that are too long"),
        (lambda: alone.dispatch((x, x), layout), "scales of x: must be fp32"),
        (lambda: alone.dispatch(x, layout, ids), "weights: must be fp32"),
        (lambda: alone.dispatch(x, layout, out=x), "out: must not overlap x"),
        (lambda: alone.combine(rows, fresh), "layout: must have been given to a dispatch"),
        (lambda: alone.combine(rows[:2], layout), "rows: must have 3 rows"),
        (lambda: alone.combine(rows.half(), layout), "rows: must be bf16"),
        (lambda: alone.combine(rows, layout, bias=[x] * 3), "bias: may be two"),
    ]:
        with pytest.raises((ValueError, TypeError), match=f"^{start}"):
            call()
    assert torch.equal(alone.combine(rows, layout), x)


@pytest.mark.parametrize(
    ("limits", "cause"),
    [({"max_tokens": 2}, "more tokens"), ({"max_tokens": 3, "capacity": 2}, "more rows")],
)
def test_a_broken_promise_fails_the_group(torch, alone, limits, cause):
    layout = alone.layout(torch.zeros(3, 2, dtype=torch.int32), **limits)
    alone.dispatch(torch.ones(3, 64), layout).rows.cpu()
    with pytest.raises(warpsmith.RankError, match=cause):
        alone.group.check()
