"""MXFP4, biases, activations, static scales, the dense MLP and batch-invariant calls."""

import pytest
import warpsmith
from warpsmith import moe, mxfp4


def activations(torch):
    functional = torch.nn.functional
    return {
        "silu": lambda g, u: functional.silu(g) * u,
        "gelu": lambda g, u: functional.gelu(g) * u,
        "gelu_tanh": lambda g, u: functional.gelu(g, approximate="tanh") * u,
        warpsmith.ClampedSilu(1.5, 1.0): lambda g, u: (
            g.clamp(max=1) * torch.sigmoid(1.5 * g.clamp(max=1)) * (u.clamp(-1, 1) + 1)
        ),
    }


def test_each_activation_is_pytorchs(torch):
    a, b, up = (torch.randn(rows, 72).bfloat16() / 3 for rows in (5, 40, 40))
    bias, up_bias = torch.randn(2, 40)
    sums = a.double() @ b.double().T + bias, a.double() @ up.double().T + up_bias
    for name, function in activations(torch).items():
        options = {"bias": bias, "up": up, "up_bias": up_bias, "out_dtype": torch.float32}
        got = warpsmith.gemm(a, b, activation=name, **options)
        torch.testing.assert_close(got.double(), function(*sums), rtol=1e-4, atol=1e-5)
    with pytest.raises(ValueError, match="^activation: must be"):
        warpsmith.gemm(a, b, up=up, activation="relu")


def test_mxfp4_rounds_once_and_one_expert_can_be_replaced(torch):
    weights, a = torch.randn(3, 24, 360), torch.randn(9, 360).bfloat16()
    codes, scales = mxfp4.quantize(weights)
    values = mxfp4.dequantize(codes, scales, out_dtype=torch.float32)
    step = (scales - 127.0).exp2().repeat_interleave(32, -1)[..., :360]
    assert ((values - weights).abs() <= step).all()
    assert torch.equal(mxfp4.dequantize(*mxfp4.quantize(values, rule="ocp")).float(), values)

    packed = mxfp4.pack(codes, scales)
    mxfp4.pack(codes[0], scales[0], out=packed.expert(2))
    ends = torch.tensor([3, 6, 9], dtype=torch.int32)
    expected = a.double().view(3, 3, 360) @ values[[0, 1, 0]].double().mT
    got = warpsmith.gemm(a, packed, ends=ends, out_dtype=torch.float32)
    torch.testing.assert_close(got.double(), expected.view(9, 24), rtol=1e-5, atol=1e-4)


def test_packed_weights_past_four_gigabytes_reach_the_last_expert(torch, gpu):
    codes = torch.randint(256, (1, 8192, 4096), dtype=torch.uint8)
    scales = torch.randint(120, 124, (130, 8192, 256), dtype=torch.uint8)
    packed = mxfp4.pack(codes.expand(130, -1, -1), scales)
    a, ends = torch.randn(5, 8192).bfloat16(), torch.tensor([0] * 129 + [5], dtype=torch.int32)
    got = warpsmith.gemm(a, packed, ends=ends, out_dtype=torch.float32)
    expected = a.double() @ mxfp4.dequantize(codes[0], scales[-1]).double().T
    torch.testing.assert_close(got.double(), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("order", [{}, {"up_first": True}, {"interleaved": True}])
def test_a_dense_fp8_mlp_with_one_scale_for_each_tensor(torch, calc_diff, order):
    fp8, scale = torch.float8_e4m3fn, torch.tensor(1 / 16)
    x, both, down = (torch.randn(shape).to(fp8) for shape in [(7, 256), (96, 256), (256, 48)])
    biases = torch.randn(96), torch.randn(256) / 4
    options = {"biases": biases, "static_scales": (torch.tensor(1.0), scale), **order}
    mlp = moe.Mlp.fused((both, scale), (down, scale), **options)

    sums = x.float() @ both.float().T * scale + biases[0]
    gate, up = (sums[:, ::2], sums[:, 1::2]) if "interleaved" in order else sums.chunk(2, -1)
    hidden = (
        torch.nn.functional.silu(up) * gate
        if "up_first" in order
        else torch.nn.functional.silu(gate) * up
    )
    expected = hidden @ down.float().T * scale + biases[1]
    out = torch.full((7, 256), torch.nan).to(fp8)
    mlp((x, torch.tensor(1.0)), out=(out, scale))
    assert calc_diff(out.float() * scale, expected, -1).max() < 0.002
    assert calc_diff(mlp(x.bfloat16()), expected, -1).max() < 0.002


@pytest.mark.parametrize("fmt", ["bf16", "fp8", "mxfp4"])
def test_a_batch_invariant_layer_gives_a_token_the_same_bits_in_any_batch(torch, fp8, fmt):
    on_gpu = torch.cuda.is_available()
    hidden, inner, batches = (
        (2048, 768, [2, 9, 40, 130, 700, 4096]) if on_gpu else (256, 128, [2, 70])
    )
    store = {
        "bf16": torch.Tensor.bfloat16,
        "fp8": fp8.quantize,
        "mxfp4": lambda it: mxfp4.pack(*mxfp4.quantize(it)),
    }[fmt]

    def mlp(*lead):
        shapes = [(inner, hidden), (inner, hidden), (hidden, inner)]
        return moe.Mlp(*(store(torch.randn(*lead, *shape) / shape[1] ** 0.5) for shape in shapes))

    gate, router = torch.randn(8, hidden).bfloat16() / 32, moe.Router("softmax", 2)
    layer = moe.Layer(mlp(8), shared=mlp(), gate=gate, router=router, batch_invariant=True)
    token = torch.randn(1, hidden).bfloat16()
    alone = layer(token)
    for batch in batches:
        x, place = torch.randn(batch, hidden).bfloat16(), int(torch.randint(batch, ()))
        x[place] = token
        out = layer(x)
        if on_gpu:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                replayed = layer(x)
            graph.replay()
            assert torch.equal(replayed, out)
        assert torch.equal(out[place], alone[0]), batch


@pytest.mark.parametrize("target", ["sm_90a", "gfx942", "sm_100a", "gfx950"])
def test_fp8_activations_meet_mxfp4_only_where_an_instruction_does_it(torch, target):
    if torch.cuda.is_available():
        pytest.skip("is for the emulator")
    warpsmith.emulate(target)
    codes, scales = mxfp4.quantize(torch.randn(24, 360))
    packed, a = mxfp4.pack(codes, scales), warpsmith.quantize(torch.randn(9, 360))
    # On Hopper `for_fp8` would pack them anew.
    packed = packed._replace(takes_fp8=True) if target == "sm_90a" else packed.for_fp8()
    refusals = {
        "sm_90a": "^b: is MXFP4 for FP8 activations, which needs gfx950",
        "gfx942": "^b: .* packed weights take only 16-bit activations here",
    }
    if target in refusals:
        with pytest.raises(ValueError, match=refusals[target]):
            warpsmith.gemm(a, packed)
        return
    tokens = a[0].double() * a[1].repeat_interleave(128, -1)[:, :360]
    got = warpsmith.gemm(a, packed, out_dtype=torch.float32)
    expected = tokens @ mxfp4.dequantize(codes, scales).double().T
    torch.testing.assert_close(got.double(), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("is_fp8", [False, True])
def test_an_ungated_mlp_squares_its_relu(torch, fp8, calc_diff, is_fp8):
    matrices = [torch.randn(3, *sides) / 12 for sides in [(128, 256), (256, 128)]]
    up, down = [fp8.quantize(it) if is_fp8 else it.bfloat16() for it in matrices]
    biases = torch.randn(3, 128), torch.randn(3, 256)
    x, ids, weights = torch.randn(9, 256).bfloat16(), torch.randint(3, (9, 1)), torch.ones(9, 1)
    layer = moe.Layer(moe.Mlp(None, up, down, (None, *biases), "relu2"))

    up, down = [fp8.dequantize(it) if is_fp8 else it.float() for it in (up, down)]
    own = ids[:, 0]
    hidden = (torch.einsum("tk,tnk->tn", x.float(), up[own]) + biases[0][own]).relu().square()
    expected = torch.einsum("tk,tnk->tn", hidden, down[own]) + biases[1][own]
    assert calc_diff(layer(x, ids, weights), expected, -1).max() < (0.003 if is_fp8 else 1e-5)


def test_only_relu2_goes_without_a_gate(torch):
    a, b = torch.randn(5, 64).bfloat16(), torch.randn(16, 64).bfloat16()
    a[0, 0] = torch.nan
    got = warpsmith.gemm(a, b, activation="relu2", out_dtype=torch.float32)
    expected = (a.float() @ b.float().T).relu().square()
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    with pytest.raises(ValueError, match="^activation: gelu applies only with up"):
        warpsmith.gemm(a, b, activation="gelu")
    with pytest.raises(ValueError, match="^activation: silu applies only with up"):
        moe.Mlp(None, b, b.T.contiguous())(a)
    with pytest.raises(ValueError, match="^biases: must have one for the gate if"):
        moe.Mlp(None, b, b.T.contiguous(), (a[1, :16], a[1, :16], a[1]), "relu2")(a)


def test_formats_and_activations_cross_by_name(torch):
    a, b = torch.randn(5, 64).bfloat16(), torch.randn(16, 64).bfloat16()
    packed = mxfp4.pack(*mxfp4.quantize(b))
    with pytest.raises(ValueError, match='^format: must be mxfp4, .* not "int3"'):
        warpsmith.gemm(a, warpsmith.formats.Quantized(*packed[:3], "int3", "bf16"))
    with pytest.raises(ValueError, match="^activation: must be a name"):
        warpsmith.gemm(a, b, up=b, activation=(7.0,))
