"""No gradient is silently left out, and autograd learns of every write."""

import pytest
import warpsmith
from warpsmith import ep, moe

FILL = """/* warpsmith
format = 1
kernel = "fill"
[arguments]
x = "View<const bf16>"
out = "View<bf16>"
*/
#include "include/numeric.cuh"
extern "C" __global__ void fill({{arguments}}) { if (thread_index() == 0) out(0, 0) = x(0, 0); }
"""
OPS = "gemm weight bias pack mlp layer scatter combine kernel all_reduce all_gather exchange"


@pytest.fixture
def call(torch):
    """Runs an op from `x` to `out`, which are both bf16 [8, 64]."""

    def normal(*shape):
        return torch.randn(shape).bfloat16() / 8

    b, ids, factors = normal(64, 64), torch.zeros(8, 1, dtype=torch.int32), torch.ones(8, 1)
    rows, plain = torch.arange(8, dtype=torch.int32)[:, None], normal(8, 64)
    (group,) = warpsmith.Group.of_threads([b.device])

    def collectives():
        return warpsmith.Collectives(group, torch.bfloat16, scratch_bytes=2 << 20)

    def exchange(x, out):
        made = ep.Exchange(group, experts=1, top_k=1, hidden=64, max_tokens=8)
        got = made.dispatch(x, ids, split=True)()
        made.combine(got.rows, None, got.handle, out=out)

    ops = {
        "gemm": lambda x, out: warpsmith.gemm(x, b, out=out),
        "weight": lambda x, out: warpsmith.gemm(plain, x.repeat(8, 1), out=out),
        "bias": lambda x, out: warpsmith.gemm(plain, b, bias=x[0], out=out),
        "pack": lambda x, out: warpsmith.pack(x, out=out),
        "mlp": lambda x, out: moe.Mlp(b, b, b)(x, out=out),
        "layer": lambda x, out: moe.Layer(moe.Mlp(b[None], b[None], x.repeat(8, 1)[None]))(
            plain, ids, factors, out=out
        ),
        "scatter": lambda x, out: moe.scatter(x, rows, out=out),
        "combine": lambda x, out: moe.combine(plain, rows, x[:, :1], out=out),
        "kernel": lambda x, out: warpsmith.Kernel.from_source(FILL)[1](x, out),
        "all_reduce": lambda x, out: collectives().all_reduce(x, out=out),
        "all_gather": lambda x, out: collectives().all_gather(x, out=out),
        "exchange": exchange,
    }
    return lambda name, x, out: ops[name](x, out)


@pytest.mark.parametrize("op", OPS.split())
def test_forward_works_backward_raises_and_a_write_is_seen(torch, call, op):
    x = torch.randn(8, 64).bfloat16().requires_grad_()
    plain, saved = torch.zeros_like(x), torch.zeros_like(x)
    earlier = (x * saved).sum()
    with torch.no_grad():
        call(op, x, plain)
        call(op, x, saved)
    assert not plain.requires_grad
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        earlier.backward()

    out = torch.zeros(9, 64, dtype=torch.bfloat16)[1:]
    call(op, x, out)
    assert torch.equal(out, plain)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        (x + out).sum().backward()


def test_results_of_other_types_and_counters_are_covered(torch):
    x = torch.randn(8, 128).bfloat16().requires_grad_()
    ids, weights = moe.route(x[:, :8], moe.Router("softmax", 2))
    for result in (*warpsmith.quantize(x), weights):
        with pytest.raises(NotImplementedError, match="no backward pass"):
            result.float().sum().backward()
    counter = torch.zeros(1, dtype=torch.int32)
    moe.sort(ids, 8, invalid_ids=counter)
    assert counter._version == 1
    with torch.inference_mode():
        assert not warpsmith.pack(x).requires_grad


def test_a_leaf_that_is_written_refuses_a_gradient_until_it_is_written_again(torch, call):
    leaf = torch.ones(8, 64, dtype=torch.bfloat16, requires_grad=True)
    call("all_reduce", leaf, leaf)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        leaf.sum().backward()
    with torch.no_grad():
        call("all_reduce", leaf, leaf)
    assert torch.autograd.grad(leaf.sum(), leaf)[0].eq(1).all()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.slow
def test_a_compiled_backward_raises_too(torch, backend):
    x, b = torch.randn(8, 64).bfloat16().requires_grad_(), torch.randn(64, 64).bfloat16()
    torch.compiler.reset()
    got = torch.compile(lambda x: x + warpsmith.gemm(x, b), fullgraph=True, backend=backend)(x)
    assert torch.equal(got, x + warpsmith.gemm(x, b))
    with pytest.raises(NotImplementedError, match="no backward pass"):
        got.sum().backward()
