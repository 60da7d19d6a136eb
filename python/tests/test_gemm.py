import pytest
import warpsmith


def assert_near(got, expected):
    """Each element within bfloat16's rounding, plus a little of the results' usual size."""
    allowed = expected.abs() / 256 + expected.square().mean().sqrt() / 200
    assert ((got.double() - expected).abs() <= allowed).all()


@pytest.mark.parametrize("m", [1, 77, 1000])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_product_matches_float64(torch, m, dtype):
    a, b = (torch.randn(rows, 520, dtype=getattr(torch, dtype)) for rows in (m, 333))
    out = warpsmith.gemm(a, b)
    assert out.dtype == a.dtype
    assert_near(out, a.double() @ b.double().T)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"), [((), ()), ((1,), (200,)), ((50,), (1, 1)), ((50, 1), (200, 1))]
)
def test_the_shape_of_scales_says_what_they_cover(torch, a_shape, b_shape):
    a, b = (torch.randn(rows, 256).to(torch.float8_e4m3fn) for rows in (50, 200))
    a_scales, b_scales = torch.rand(a_shape) + 0.5, torch.rand(b_shape) + 0.5
    expected = (a.double() * a_scales.reshape(-1, 1)) @ (b.double() * b_scales.reshape(-1, 1)).T
    assert_near(warpsmith.gemm((a, a_scales), (b, b_scales)), expected)


def test_rows_that_end_inside_16_bytes_work_once_packed(torch, fp8):
    a, b = torch.randn(40, 360, dtype=torch.bfloat16), fp8.quantize(torch.randn(300, 360))
    quantized = warpsmith.quantize(a)
    with pytest.raises(ValueError, match="^b: must have rows that start at multiples of 16"):
        warpsmith.gemm(quantized, b)
    out = warpsmith.gemm(quantized, (warpsmith.pack(b[0]), b[1]))
    assert_near(out, fp8.dequantize(quantized, 1).double() @ fp8.dequantize(b).double().T)


def test_the_three_groupings_agree(torch):
    a, b = torch.randn(3, 128, 64).bfloat16(), torch.randn(3, 48, 64).bfloat16()
    counts = torch.tensor([100, 0, 128], dtype=torch.int32)
    live = torch.arange(128) < counts[:, None]
    expected = (a.double() @ b.double().mT)[live]
    row_ids = torch.where(live, torch.arange(3)[:, None], -1).int().flatten()
    assert_near(warpsmith.gemm(a, b, counts=counts, expected_rows=64)[live], expected)
    assert_near(warpsmith.gemm(a.flatten(0, 1), b, row_ids=row_ids)[live.flatten()], expected)
    assert_near(warpsmith.gemm(a[live], b, ends=counts.cumsum(0).int()), expected)


def test_empty_products(torch):
    ones = torch.ones(4, 16, dtype=torch.bfloat16)
    assert warpsmith.gemm(ones[:0], ones).shape == (0, 4)
    assert warpsmith.gemm(ones, ones[:0]).shape == (4, 0)
    out = torch.full((4, 4), 7.0)
    assert (warpsmith.gemm(ones[:, :0], ones[:, :0], out=out) == 0).all()


def test_bad_arguments_are_refused_by_name(torch):
    a = torch.ones(16, 16, dtype=torch.bfloat16)
    eight = a.to(torch.float8_e4m3fn)
    one = torch.ones(())
    for arguments, message in [
        ((a.to("meta"), a), "a: must be on a GPU, not on meta"),
        ((a, a.double()), "b: its dtype: must be"),
        ((a, a.half()), "a: must be fp16, not bf16"),
        ((a, a.T), "b: must have stride 1 in its last dimension"),
        ((a[:, 1:9], a[:, :8]), "a: must have rows that start at multiples of 16 bytes"),
        ((a[:, :8], a), r"a: must have the shape \[M, K\] = \[16, 16\], not \[16, 8\]"),
        ((a[None, None], a), "a: may have 3 dimensions, not 4"),
        ((eight, (eight, one)), "a: is e4m3fn and needs scales"),
        (((eight, one), (eight, one.to("meta"))), "scales of b: must be on a GPU"),
        (((eight, torch.ones(3)), (eight, one)), "scales of a: must have the shape"),
    ]:
        with pytest.raises(ValueError, match="^" + message):
            warpsmith.gemm(*arguments)
    with pytest.raises(ValueError, match="^out: must not overlap a"):
        warpsmith.gemm(a, a.clone(), out=a)


def test_cpu_tensors_are_refused_unless_emulating(torch):
    warpsmith.emulate(None)
    a = torch.ones(16, 16, dtype=torch.bfloat16, device="cpu")
    with pytest.raises(ValueError, match="^a: must be on a GPU, not on cpu"):
        warpsmith.gemm(a, a)


def test_tensors_on_two_devices_are_refused(torch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    a = torch.ones(16, 16, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="^b: must be on cuda:0, as the stream is, not on cuda:1"):
        warpsmith.gemm(a, a.to("cuda:1"))


def test_tensors_without_the_dlpack_table_take_the_slow_way(torch):
    class Older(torch.Tensor):
        __dlpack_c_exchange_api__ = None

    a, b = torch.randn(9, 64).bfloat16(), torch.nn.Parameter(torch.randn(24, 64).bfloat16())
    assert torch.equal(warpsmith.gemm(a.as_subclass(Older), b), warpsmith.gemm(a, b))


@pytest.mark.parametrize("rows", [5, 100])
def test_groups_of_row_ids_may_start_anywhere(torch, rows):
    a, b = torch.randn(3 * rows, 64).bfloat16(), torch.randn(3, 40, 64).bfloat16()
    row_ids = torch.arange(3 * rows, dtype=torch.int32) // rows
    expected = torch.einsum("mk,mnk->mn", a.float(), b[row_ids].float())
    assert_near(warpsmith.gemm(a, b, row_ids=row_ids), expected)


def test_a_negative_count_is_refused_by_name(torch):
    a = torch.ones(8, 64).bfloat16()
    for name, call in [
        ("sms", lambda: warpsmith.gemm(a, a, sms=-1)),
        ("sms", lambda: warpsmith.quantize(a, sms=1 << 70)),
        ("expected_rows", lambda: warpsmith.gemm(a, a, expected_rows=-1)),
        ("tokens", lambda: warpsmith.moe.Mlp(a, a, a).workspace_bytes(-1)),
        ("experts", lambda: warpsmith.moe.sort(a.int(), -1)),
    ]:
        with pytest.raises(ValueError, match=f"^{name}: "):
            call()
