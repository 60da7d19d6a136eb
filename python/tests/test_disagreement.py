"""Ranks that disagree in anything that changes the result all get a RankError."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import warpsmith
from warpsmith import ep

pytestmark = pytest.mark.usefixtures("cpu")


def errors_of(body):
    def rank(group):
        try:
            body(group)
            group.check()
        except warpsmith.RankError as error:
            return str(error)
        return None

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(rank, warpsmith.Group.of_threads(["cpu"] * 2)))


@pytest.mark.parametrize(
    "calls",
    [
        [("all_reduce", 0, "bfloat16"), ("all_reduce", 8, "bfloat16")],
        [("reduce_scatter", 8, "bfloat16"), ("reduce_scatter", 0, "bfloat16")],
        [("all_gather", 0, "bfloat16"), ("all_gather", 8, "bfloat16")],
        [("all_gather", 0, "bfloat16"), ("all_reduce", 0, "bfloat16")],
        [("all_gather", 8, "bfloat16"), ("all_gather", 8, "float16")],
        [("all_gather", 8, "int64"), ("all_gather", 8, "float64")],
        [("all_gather", 4, "int32"), ("all_gather", 8, "int16")],
    ],
)
def test_collectives(torch, calls):
    def body(group, index):
        collectives = warpsmith.Collectives(group, torch.bfloat16, scratch_bytes=2 << 20)
        name, size, dtype = calls[index]
        getattr(collectives, name)(torch.ones(size, dtype=getattr(torch, dtype)))

    assert errors_of(lambda group: body(group, 0)) == [None, None]
    assert all("made another call" in it for it in errors_of(lambda it: body(it, it.rank)))


def test_symmetric_tensors_of_the_same_bytes(torch):
    types, shapes = [torch.float16, torch.bfloat16], [(2, 4), (4, 2)]
    assert all("dtype" in e for e in errors_of(lambda it: it.zeros(8, dtype=types[it.rank])))
    assert all(
        "shape" in e for e in errors_of(lambda it: it.zeros(shapes[it.rank], dtype=types[0]))
    )


@pytest.mark.parametrize("tokens", [(8, 8), (8, 0)])
def test_handles_even_of_the_same_routing(torch, tokens):
    x, ids = torch.randn(8, 64).bfloat16(), torch.randint(4, (8, 2))

    def body(group, index):
        exchange = ep.Exchange(group, experts=4, top_k=2, hidden=64, max_tokens=8)
        count = tokens[group.rank]
        got = [exchange.dispatch(it[:count], ids[:count]) for it in (x, -x)][index]
        exchange.combine(got.rows, None, ep.Handle(*got.handle))

    assert errors_of(lambda group: body(group, 0)) == [None, None]
    assert all("made another call" in it for it in errors_of(lambda it: body(it, it.rank)))


@pytest.mark.parametrize("difference", ["cast", "given scale"])
def test_how_tokens_are_cast(torch, difference):
    x, ids = torch.randn(8, 128).bfloat16(), torch.randint(4, (8, 2))

    def body(group, index):
        exchange = ep.Exchange(group, experts=4, top_k=2, hidden=128, max_tokens=8)
        if difference == "cast":
            exchange.dispatch(x, ids, cast=["fp8", "fp8_rounded"][index])
        else:
            rows = torch.empty(2, 16, 128, dtype=torch.float8_e4m3fnuz)
            exchange.dispatch(x, ids, out=(rows, torch.tensor([0.5 + index])))

    assert errors_of(lambda group: body(group, 1)) == [None, None]
    assert all("made another call" in it for it in errors_of(lambda it: body(it, it.rank)))
