"""Tensors as serving engines keep them give the bits of their plain forms."""

import pytest
import warpsmith
from warpsmith import moe, mxfp4

EXPERTS, HIDDEN, INNER = 4, 256, 128


@pytest.fixture
def block_fp8(torch, fp8):
    shapes = (EXPERTS, 2 * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER)
    return [fp8.quantize(torch.randn(shape) / shape[-1] ** 0.5) for shape in shapes]


@pytest.fixture
def batch(torch):
    return torch.randn(7, HIDDEN).bfloat16(), torch.randint(EXPERTS, (7, 3)), torch.rand(7, 3)


@pytest.mark.parametrize("tokens", [7, 400])
def test_an_expert_map_and_uint32_ids_need_no_exchange(torch, block_fp8, tokens):
    x, weights = torch.randn(tokens, HIDDEN).bfloat16(), torch.rand(tokens, 3)
    ids, mlp = torch.randint(-1, 7, (tokens, 3), dtype=torch.int32), moe.Mlp.fused(*block_fp8)
    served_by = torch.tensor([2, -1, 0, 0, 3, 1], dtype=torch.int32)
    mapped = torch.nn.functional.pad(served_by, (0, 1), value=-1)[ids]
    invalid = torch.zeros(1, dtype=torch.int32)
    layer = moe.Layer(mlp, expert_map=served_by)
    got = layer(x, ids.view(torch.uint32), weights, invalid_ids=invalid)
    assert torch.equal(got, moe.Layer(mlp)(x, mapped, weights))
    assert invalid.item() == (ids == 6).sum().item()


def test_the_routed_sum_is_scaled_and_the_shared_experts_are_not(torch, block_fp8, batch):
    mlp, (x, ids, weights) = moe.Mlp.fused(*block_fp8), batch
    shared = moe.Mlp.fused(*[(values[0], scales[0]) for values, scales in block_fp8])
    got = moe.Layer(mlp, shared=shared, scale=4.0)(x, ids, weights)
    assert torch.equal(got, moe.Layer(mlp, shared=shared)(x, ids, 4 * weights))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_biases_may_have_16_bits(torch, block_fp8, batch, dtype):
    def run(convert):
        torch.manual_seed(1)
        first, second, gate_bias, router_bias = (
            convert(torch.randn(shape).to(getattr(torch, dtype)))
            for shape in [(EXPERTS, 2 * INNER), (EXPERTS, HIDDEN), EXPERTS, EXPERTS]
        )
        return moe.Layer(
            moe.Mlp.fused(*block_fp8, biases=(first, second)),
            gate=torch.randn(EXPERTS, HIDDEN).bfloat16() / 16,
            gate_bias=gate_bias,
            router=moe.Router("sigmoid", 2, bias=router_bias),
        )(batch[0])

    assert torch.equal(run(lambda it: it), run(lambda it: it.float()))


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e8m0fnu", "int32"])
def test_scales_may_be_narrow_or_packed(torch, dtype):
    a, b = (torch.randn(rows, 1024).to(torch.float8_e4m3fn) for rows in (9, 136))
    exponents = [torch.randint(120, 130, (rows, 8), dtype=torch.uint8) for rows in (9, 136)]
    plain = [torch.exp2(it - 127.0) for it in exponents]
    narrow = [it.bfloat16() for it in plain]
    if dtype != "bfloat16":
        narrow = [it.view(getattr(torch, dtype)) for it in exponents]
    got = warpsmith.gemm((a, narrow[0]), (b, narrow[1]), out_dtype=torch.float32)
    real_a, real_b = (
        it.double() * by.repeat_interleave(128, 1) for it, by in zip((a, b), plain, strict=True)
    )
    expected = real_a @ real_b.T
    torch.testing.assert_close(got.double(), expected, rtol=0, atol=2e-3 * expected.std().item())


@pytest.mark.parametrize("order", [{}, {"up_first": True}, {"interleaved": True}])
def test_each_half_of_a_fused_matrix_may_have_one_scale(torch, block_fp8, batch, order):
    (both, _), (down, _) = block_fp8
    scales, down = torch.rand(EXPERTS, 2) / 2000, (down, torch.rand(EXPERTS) / 2000)
    halves = (both[:, ::2], both[:, 1::2]) if "interleaved" in order else both.chunk(2, 1)
    pairs = list(zip(halves, scales.unbind(1), strict=True))[:: -1 if "up_first" in order else 1]
    got = moe.Layer(moe.Mlp.fused((both, scales), down, **order))(*batch)
    assert torch.equal(got, moe.Layer(moe.Mlp(*pairs, down))(*batch))


def test_an_fp32_gate_is_not_rounded(torch, block_fp8, batch):
    x, mlp, router = batch[0].abs(), moe.Mlp.fused(*block_fp8), moe.Router("softmax", 1)
    # In 16 bits all rows are equal, and the tie goes to expert 0.
    gate = (1 + torch.arange(EXPERTS)[:, None] / 4096).expand(-1, HIDDEN) / 64
    logits = (x.double() @ gate.double().T).float()
    ids, weights = moe.route(logits, router)
    assert (ids == EXPERTS - 1).all()
    got = moe.Layer(mlp, gate=gate, router=router)(x)
    torch.testing.assert_close(got, moe.Layer(mlp)(x, ids, weights), rtol=0.01, atol=1e-4)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_experts_run_on_masked_rows_and_leave_the_others(torch, block_fp8, is_quantized):
    x, counts = torch.randn(EXPERTS, 12, HIDDEN).bfloat16(), [12, 0, 5, 1]
    rows, out = x, torch.full_like(x, 7)
    if is_quantized:
        rows = tuple(it.unflatten(0, (EXPERTS, -1)) for it in warpsmith.quantize(x.flatten(0, 1)))
    options = {"counts": torch.tensor(counts).int(), "batch_invariant": True}
    moe.Mlp.fused(*block_fp8)(rows, out=out, **options)
    for expert, count in enumerate(counts):
        alone = moe.Mlp.fused(*[(values[expert], scales[expert]) for values, scales in block_fp8])
        assert torch.equal(out[expert, :count], alone(x[expert, :count], batch_invariant=True))
        assert (out[expert, count:] == 7).all()


@pytest.mark.parametrize("seed", range(20))
def test_a_workspace_from_sizes_alone_serves_every_format(torch, seed):
    torch.manual_seed(seed)
    tokens, top_k, experts, hidden, inner = (
        int(torch.randint(1, most, ())) for most in (5000, 9, 300, 40, 40)
    )
    hidden, inner = 16 * hidden, 16 * inner
    size = moe.workspace_bytes(tokens, top_k, experts=experts, hidden=hidden, intermediate=inner)

    def weights(dtype, *shape):
        values = torch.empty(experts, *shape, dtype=dtype, device="meta")
        return values if dtype == torch.bfloat16 else (values, values.new_empty(experts).float())

    def needs(dtype):
        mlp = moe.Mlp.fused(weights(dtype, 2 * inner, hidden), weights(dtype, hidden, inner))
        needed.append(moe.Layer(mlp).workspace_bytes(tokens, top_k))

    needed = []
    for dtype in (torch.bfloat16, torch.float8_e4m3fn):
        assert warpsmith.why_unsupported(lambda dtype=dtype: needs(dtype), "sm_90a") is None
    assert max(needed) == size


@pytest.mark.parametrize("shape", [(3, 24, 360), (1, 8), (16, 64)])
def test_unpacking_undoes_packing(torch, shape):
    *rows, k = shape
    codes = torch.randint(256, (*rows, k // 2), dtype=torch.uint8)
    scales = torch.randint(255, (*rows, -(-k // 32)), dtype=torch.uint8)
    got = mxfp4.unpack(mxfp4.pack(codes, scales))
    assert torch.equal(got[0], codes) and torch.equal(got[1], scales)
