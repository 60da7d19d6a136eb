"""The PyTorch ops, the module, and the query for support."""

import pytest
import warpsmith
from warpsmith import moe, mxfp4

pytestmark = pytest.mark.slow


@pytest.fixture
def compile(torch):
    def compiled(function, *arguments):
        """Calls it, with one graph for every length of the arguments."""
        for argument in arguments:
            torch._dynamo.mark_dynamic(argument, 0)
        return torch.compile(function, fullgraph=True)(*arguments)

    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield compiled


@pytest.fixture
def everything(torch, fp8):
    """A function that uses every op."""
    shapes = [(4, 128, 128)] * 3
    experts = moe.Mlp(*[fp8.quantize(torch.randn(shape) / 16) for shape in shapes])
    square = (torch.randn(128, 128) / 16).bfloat16()
    packed = mxfp4.pack(*mxfp4.quantize(square))
    dense = moe.Mlp(square, square, square, activation=warpsmith.ClampedSilu())
    gate, router = square[:4], moe.Router("sigmoid", 2, bias=torch.rand(4), renormalize=True)
    layer = moe.Layer(experts, gate=gate, router=router)
    (group,) = warpsmith.Group.of_threads([square.device])
    collectives = warpsmith.Collectives(group, ["bfloat16"], scratch_bytes=8 << 20, norm=True)
    exchange = warpsmith.ep.Exchange(group, experts=4, top_k=2, hidden=128, max_tokens=16)
    spread = moe.Layer(experts, exchange=exchange)

    def run(x):
        ids, weights = moe.route(warpsmith.gemm(x, gate, out_dtype=torch.float32), router)
        rows, ends = moe.sort(ids, 4)
        tokens = moe.scatter(warpsmith.quantize(x), rows)
        hidden = warpsmith.gemm(
            tokens, experts.gate, up=experts.up, ends=ends, out_dtype=torch.float8_e4m3fn
        )
        staged = moe.combine(warpsmith.gemm(hidden, experts.down, ends=ends), rows, weights)
        collectives.barrier()
        residual = x + 1
        normed = collectives.all_reduce_norm(x * 3, residual, square[0], 1e-6)
        return (
            staged,
            residual,
            normed,
            layer(x),
            spread(x, ids, weights),
            dense(x),
            warpsmith.gemm(x, packed),
            warpsmith.pack(x.mT),
            warpsmith.to_fnuz(experts.down)[0].view(torch.uint8),
            collectives.all_reduce(x * 2),
            collectives.reduce_scatter(collectives.all_gather(x)),
        )

    return run


def test_one_graph_serves_every_token_count(torch, compile, everything):
    for tokens in (5, 11):
        x = torch.randn(tokens, 128).bfloat16()
        for got, expected in zip(compile(everything, x), everything(x), strict=True):
            assert torch.equal(got, expected)


def test_every_op_passes_opcheck(torch, everything, monkeypatch):
    from torch.utils._python_dispatch import TorchDispatchMode

    calls = {}

    class Collect(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            if op.namespace == "warpsmith":
                calls.setdefault(op, arguments)
            return op(*arguments, **keywords or {})

    with monkeypatch.context() as patch, Collect():
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        # opcheck's copies drop padding, which eight tokens do not need.
        everything(torch.randn(8, 128).bfloat16())
    assert len(calls) == 13

    # opcheck finds undeclared writes with allclose, which has no FP8 kernels.
    def widened(*tensors, allclose=torch.allclose, **options):
        return allclose(*[it.float() if it.itemsize == 1 else it for it in tensors], **options)

    monkeypatch.setattr(torch, "allclose", widened)
    for op, arguments in calls.items():
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_a_cold_process_compiles_without_a_graph_break(torch, python, tmp_path, monkeypatch):
    monkeypatch.setenv("WARPSMITH_CACHE_DIR", str(tmp_path))
    program = """
import torch, warpsmith
device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cpu":
    warpsmith.emulate("sm_90a")
w = torch.ones(16, 64, dtype=torch.bfloat16, device=device)
product = torch.compile(lambda x: warpsmith.gemm(x, w), fullgraph=True, dynamic=True)
print(product(w[:7].clone()).eq(64).all().item(), warpsmith.stats().compiled)
"""
    assert python(program) == "True 1"


def test_the_module_runs_batches_and_refuses_a_backward_pass(torch, compile):
    from warpsmith.nn import Moe

    gate_up, down = ((torch.randn(4, n, 128) / 16).bfloat16() for n in (256, 128))
    router = moe.Router("softmax", 2)
    layer = moe.Layer(moe.Mlp.fused(gate_up, down), gate=down[0, :4], router=router)
    module, x = Moe(layer).half(), torch.randn(3, 2, 128).bfloat16().requires_grad_()
    expected = layer(x.detach().view(6, 128)).view(3, 2, 128)
    for result in (module(x), compile(module, x)):
        assert torch.equal(result, expected)
        with pytest.raises(NotImplementedError, match="no backward pass"):
            result.sum().backward()

    moved = torch.nn.Sequential(module).to("meta")[0].layer.experts
    assert moved.up.is_meta and moved.up.stride() == layer.experts.up.stride()
    assert warpsmith.why_unsupported(lambda: module(x.to("meta")), "gfx950") is None


def test_support_is_known_without_memory_or_kernels(torch):
    def meta(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    def deepseek():
        def weights(n, k):
            scales = meta(256, n // 128, k // 128, dtype=torch.float32)
            return meta(256, n, k, dtype=torch.float8_e4m3fn), scales

        mlp = moe.Mlp(weights(2048, 7168), weights(2048, 7168), weights(7168, 2048))
        moe.Layer(mlp, gate=meta(256, 7168), router=moe.Router("sigmoid", 8))(meta(64, 7168))

    before, why = warpsmith.stats(), warpsmith.why_unsupported
    assert [why(deepseek, target) for target in ("sm_90a", "sm_100a", "gfx950")] == [None] * 3
    assert "e4m3fnuz" in why(deepseek, "gfx942")
    odd = why(lambda: warpsmith.gemm(meta(4, 100), meta(8, 100)), torch.empty(0).device)
    assert odd == "b: must have a last dimension that is a multiple of 8, not 100"
    assert warpsmith.stats() == before
    with pytest.raises(ValueError, match="sm_70"):
        why(deepseek, "sm_70")
    with pytest.raises(ValueError, match="must be on a GPU, not on meta"):
        deepseek()
