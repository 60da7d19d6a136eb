import pytest
import warpsmith
from warpsmith import engram, ep, moe

SIZES = {"experts": 4, "top_k": 2, "hidden": 256, "max_tokens": 8}


@pytest.fixture
def alone(torch):
    return warpsmith.Group.of_threads([torch.empty(0).device])[0]


def test_fp8_rows_feed_the_masked_gemm_and_its_result_the_combine(torch, alone, fp8, calc_diff):
    exchange = ep.Exchange(alone, **SIZES)
    assert exchange.bytes == ep.Exchange.bytes_for(1, **SIZES)
    x, weights = torch.randn(7, 256).bfloat16(), torch.rand(7, 2)
    ids, matrices = torch.randint(4, (7, 2)), fp8.quantize(torch.randn(4, 256, 256))
    got = exchange.dispatch(x, ids, cast="fp8")
    warpsmith.gemm(got.rows, matrices, counts=got.counts, out=exchange.area())
    out = exchange.combine(exchange.area(), weights, got.handle)
    expected = torch.einsum("th,tknh,tk->tn", x.float(), fp8.dequantize(matrices)[ids], weights)
    assert calc_diff(out, expected) < 1e-3


def test_calls_out_of_order_are_refused_and_lose_nothing(torch, alone):
    exchange = ep.Exchange(alone, **SIZES, capacity=16)
    x, ids = torch.randn(8, 256).bfloat16(), torch.arange(16).view(8, 2) % 4
    pending = exchange.dispatch(x, ids, split=True)
    with pytest.raises(ValueError, match="must first receive"):
        exchange.dispatch(x, ids)
    with pytest.raises(ValueError, match="must first receive"):
        exchange.combine(pending.result.rows, None, pending.result.handle)
    got = pending()
    with pytest.raises(ValueError, match="called already"):
        pending()
    assert got.counts.tolist() == [4, 8, 12, 16]
    assert torch.equal(exchange.combine(got.rows, None, got.handle), 2 * x)
    with pytest.raises(
        warpsmith.RankError, match="brought 9 tokens, but max_tokens is 8"
    ) as raised:
        exchange.dispatch(x.new_zeros(9, 256), ids.new_zeros(9, 2))
    assert raised.value.rank == 0


def test_bad_arguments_are_refused_by_name(torch, alone):
    exchange, table = ep.Exchange(alone, **SIZES), engram.Table(alone, 4, 8, dtype=torch.bfloat16)
    x, ids = torch.ones(3, 256).bfloat16(), torch.zeros(3, 2, dtype=torch.int32)
    got = exchange.dispatch(x, ids)
    for call, start in [
        (lambda: ep.Exchange(alone, **SIZES | {"hidden": 200}), "hidden: must be a multiple"),
        (lambda: ep.Exchange(alone, **SIZES, tp=2), "tp: must divide"),
        (lambda: ep.Exchange(None, **SIZES), "group: must be"),
        (lambda: exchange.set_bound(9), "tokens: may be at most max_tokens, 8"),
        (lambda: exchange.set_bound(-1), "tokens: must be a whole number"),
        (lambda: exchange.dispatch(x.float(), ids), "x: must be bf16"),
        (lambda: exchange.dispatch(x, ids[:, :1]), "ids: must have the shape"),
        (lambda: exchange.dispatch(x, ids, cast="fp4"), "cast: must be"),
        (lambda: exchange.dispatch(x, ids, masked=ids), "masked: must have the shape"),
        (lambda: exchange.combine(got.rows[:2], None, got.handle), "rows: must have the shape"),
        (lambda: exchange.combine(got.rows, None, got), "handle: must be"),
        (
            lambda: exchange.combine(got.rows, None, got.handle, out=exchange.area()[0, :3]),
            "out: must not overlap",
        ),
        (lambda: engram.Table(alone, 4, 3, dtype=x.dtype), "columns: must make"),
        (lambda: engram.Table(alone, 2**30, 2**19, dtype=x.dtype), "rows: need"),
        (lambda: table.write(x[:, :8].contiguous(), first=2), "values: must fit"),
        (lambda: table.fetch(ids.float()), "indices: must be int32"),
    ]:
        with pytest.raises((ValueError, TypeError), match=f"^{start}"):
            call()


def test_a_layer_over_an_exchange_matches_the_plain_one(torch, on_ranks, calc_diff):
    gate, up, down = (torch.randn(3, 4, 256, 256) / 16).bfloat16()
    x, weights = torch.randn(2, 5, 256).bfloat16(), torch.rand(2, 5, 2)
    ids = torch.randint(-1, 4, (2, 5, 2))
    whole = moe.Layer(moe.Mlp(gate, up, down))
    expected = whole(x.flatten(0, 1), ids.flatten(0, 1), weights.flatten(0, 1))

    def rank(group):
        own = slice(2 * group.rank, 2 * group.rank + 2)
        exchange = ep.Exchange(group, **SIZES)
        layer = moe.Layer(moe.Mlp(gate[own], up[own], down[own]), exchange=exchange)
        return layer(x[group.rank], ids[group.rank], weights[group.rank])

    assert calc_diff(torch.cat(on_ranks(2, rank)), expected) < 1e-5


def test_an_exchange_for_the_fused_layer_offers_nothing_else(torch, alone):
    exchange = ep.Exchange(alone, **SIZES, fused=True)
    x, ids = torch.ones(3, 256).bfloat16(), torch.zeros(3, 2, dtype=torch.int32)
    with pytest.raises(ValueError, match="takes only FP8 weights"):
        moe.Layer(moe.Mlp(*torch.ones(3, 4, 256, 256).bfloat16()), exchange=exchange)
    for call in (exchange.area, lambda: exchange.dispatch(x, ids)):
        with pytest.raises(ValueError, match=r"^exchange: is for the fused layer"):
            call()
