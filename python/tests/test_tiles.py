"""The tiles of format 2, against PyTorch."""

import numpy as np
import pytest
import warpsmith
from language import kernel

COPY = kernel(
    "x: const T[_, _, _, _]; out: OUT[_, _, _]; row: int32; column: int32; limit: int32",
    """const auto rows = arange<R>(row); const auto columns = arange<C>(column);
    const auto tile = load(x(1, program_id(), rows, columns), trans(rows) != 1, 7);
    store(out(program_id(), rows, columns), tile, columns < limit);
    store(out(program_id() + 2, rows, columns), tile);""",
    T="dtype",
    OUT="dtype",
    R="int",
    C="int",
)


@pytest.mark.parametrize(
    ("dtype", "out_dtype", "rows", "columns"),
    [
        ("bfloat16", "float32", 5, 24),
        ("float16", "bfloat16", 3, 1032),
        ("int8", "int16", 33, 16),
        ("float8_e5m2", "int64", 2, 7),
        ("uint32", "bool", 4, 516),
        ("bool", "float8_e4m3fn", 1, 64),
    ],
)
def test_one_variant_copies_any_strides_and_edges(torch, vendor, dtype, out_dtype, rows, columns):
    dtype, out_dtype, width = getattr(torch, dtype), getattr(torch, out_dtype), columns // 8 * 8 + 8
    whole = torch.randint(0, 6, (2, 2, rows + 2, 2 * width + 16)).to(dtype)
    variants = []
    for part, corner, limit in [
        (np.s_[..., :width], (0, 0), 16),
        (np.s_[..., : width - 3], (1, 8), 13),
        (np.s_[..., 1 : width + 1], (-1, -3), width),
        (np.s_[..., : 2 * width : 2], (2, 0), 0),
    ]:
        x = whole[part]
        out = torch.full((4, rows + 3, whole.shape[-1]), 3).to(out_dtype)
        expected, inside = out.float(), np.s_[max(corner[0], 0) : corner[0] + rows]
        COPY[2](x, out[:, :-1][part], *corner, limit, R=rows, C=columns)

        values = x[1].float()
        values[:, 1] = torch.tensor(7).to(dtype).float()
        values = values.to(out_dtype).float()
        for half, end in [(np.s_[:2], limit), (np.s_[2:], width * 2)]:
            across = np.s_[max(corner[1], 0) : min(end, corner[1] + columns)]
            expected[half, :-1][part][:, inside, across] = values[:, inside, across]
        assert torch.equal(out.float(), expected)
        variants.append(warpsmith.stats().compiled + warpsmith.stats().cached)
    assert len(set(variants)) == 1


@pytest.mark.parametrize(("rows", "columns"), [(3, 520), (16, 512)])
def test_a_range_of_two_dimensions_is_cut_at_the_ends_of_a_vector(torch, vendor, rows, columns):
    copy = kernel(
        "x: const bf16[N]; out: bf16[N]; start: int32",
        f"const auto at = arange<{rows}, {columns}>(start); store(out(at), load(x(at)));",
    )
    size = rows * columns
    for start, length in [(0, size), (3, 2 * size), (-columns - 5, size), (1, size - columns - 9)]:
        x, out = torch.randn(length).bfloat16(), torch.full((3 * size,), 9).bfloat16()
        expected, inside = out.clone(), np.s_[max(start, 0) : min(start + size, length)]
        expected[inside] = x[inside]
        copy[1](x, out[:length], start)
        assert torch.equal(out, expected)


@pytest.mark.parametrize(
    ("rows", "columns", "warps"), [(5, 37, 4), (64, 8, 2), (3, 2600, 8), (2, 8200, 16)]
)
def test_reductions_and_scans_go_along_either_axis(torch, vendor, rows, columns, warps):
    x = torch.randint(-50, 50, (rows, columns)).float()
    wide, down, across = (
        torch.full(it, torch.nan) for it in [(5, *x.shape), (4, rows), (3, columns)]
    )
    whole, top = torch.zeros(5), torch.zeros(2, rows, 3)
    kernel(
        "x: const fp32[R, C]; wide: fp32[5, R, C]; down: fp32[4, R]; across: fp32[3, C];"
        "whole: fp32[5]; top: fp32[2, R, 3]",
        """const auto r = arange<R>(); const auto c = arange<C>(); const auto t = load(x(r, c));
        store(wide(0, r, c), t - max<1>(t) + min<0>(t));
        store(wide(1, r, c), cumsum<1>(t));
        store(wide(2, r, c), cumsum<0>(t));
        store(wide(3, r, c), associative_scan(t, [](float a, float b) { return b > 20 ? b : a; }));
        store(wide(4, r, c), trans(trans(t) + load(x(r, 0))) * load(x(0, c)));
        store(down(0, r), sum<1>(t)); store(down(1, r), argmax<1>(t));
        store(down(2, r), sum<-1>(t > 0)); store(down(3, r), argmin<1>(t));
        store(across(0, c), sum<0>(t)); store(across(1, c), argmax<0>(t));
        store(across(2, c), reduce<0>(cast<int32>(t), [](int a, int b) { return a ^ b; }, 0));
        store(whole(0), sum(t)); store(whole(1), argmin(t)); store(whole(2), max(t));
        store(whole(3), sum<0>(load(x(0, c)))); store(whole(4), min(cast<int64>(t)));
        const auto [values, indices] = topk<3>(t);
        store(top(0, r, arange<3>()), values); store(top(1, r, arange<3>()), indices);""",
        header=f"warps = {warps}",
        R="int",
        C="int",
    )[1](x, wide, down, across, whole, top)

    latest = torch.where(x > 20, torch.arange(columns), 0).cummax(1).values
    broadcast = x - x.amax(1, True) + x.amin(0), x.cumsum(1), x.cumsum(0), x.gather(1, latest)
    assert torch.equal(wide, torch.stack([*broadcast, (x + x[:, :1]) * x[0]]))
    assert torch.equal(down, torch.stack([x.sum(1), x.argmax(1), (x > 0).sum(1), x.argmin(1)]))
    parity = torch.as_tensor(np.bitwise_xor.reduce(x.int().cpu().numpy()))
    assert torch.equal(across, torch.stack([x.sum(0), x.argmax(0), parity]))
    assert torch.equal(whole, torch.stack([x.sum(), x.argmin(), x.max(), x[0].sum(), x.min()]))
    assert torch.equal(top, torch.stack(x.sort(descending=True, stable=True))[..., :3])


def test_nan_is_passed_over_and_ranks_last(torch, vendor):
    x, out = torch.tensor([torch.nan, 2, -torch.inf, 2, torch.nan]), torch.zeros(8)
    kernel(
        "x: const fp32[5]; out: fp32[8]",
        """const auto t = load(x(arange<5>()));
        store(out(0), max(t)); store(out(1), min(t)); store(out(2), argmax(t));
        store(out(arange<5>(3)), topk<5>(t).indices);""",
    )[1](x, out)
    assert out.tolist() == [2, -torch.inf, 1, 1, 3, 0, 2, 4]


def test_tiles_of_ids_gather_and_scatter_and_are_masked(torch, vendor):
    x, ids = torch.randn(9, 40), torch.tensor([3, -1, 8, 9, 0, 5], dtype=torch.int32)
    picks = torch.randint(-2, 42, (6, 12))
    rows, scattered, picked, paired = (torch.ones(it) for it in [(6, 40), (9, 40), (6, 12), (6,)])
    kernel(
        "x: const fp32[9, 40]; ids: const int32[6]; picks: const int64[6, 12]; rows: fp32[6, 40];"
        "scattered: fp32[9, 40]; picked: fp32[6, 12]; paired: fp32[6]",
        """const auto six = arange<6>(); const auto c = arange<40>();
        const auto own = load(ids(six));
        const auto gathered = load(x(own, c), true, -5);
        store(rows(six, c), gathered);
        store(scattered(own, c), gathered * 2);
        store(picked(six, arange<12>()), load(x(six, load(picks(six, arange<12>())))));
        store(paired(six), load(x(six, trans(own))));""",
    )[1](x, ids, picks, rows, scattered, picked, paired)
    real = (ids >= 0) & (ids < 9)
    assert torch.equal(rows, torch.where(real[:, None], x[ids.clamp(0, 8)], -5))
    assert torch.equal(scattered, torch.where(torch.isin(torch.arange(9), ids)[:, None], 2 * x, 1))
    assert torch.equal(picked, x[:6].gather(1, picks.clamp(0, 39)) * ((picks >= 0) & (picks < 40)))
    assert torch.equal(paired, x[torch.arange(6), ids.clamp(min=0)] * (ids >= 0))


def test_a_large_tile_changes_its_layout_in_passes(torch, vendor):
    x, out = torch.randn(100, 136), torch.zeros(136, 100)
    kernel(
        "x: const fp32[R, C]; out: fp32[C, R]",
        "store(out(arange<C>(), arange<R>()), trans(load(x(arange<R>(), arange<C>()))));",
        header="warps = 8",
        R="int",
        C="int",
    )[1](x, out)
    assert torch.equal(out, x.T)


# With the bound on each one's relative error, and on its absolute error.
FUNCTIONS = {
    "exp": (1e-5, 2e-38),
    "exp2": (3e-7, 2e-38),
    "log": (4e-7, 0),
    "log2": (4e-7, 0),
    "sqrt": (1e-7, 0),
    "rsqrt": (3e-7, 0),
    "sin": (0, 3e-7),
    "cos": (0, 3e-7),
    "tanh": (2e-6, 0),
    "erf": (1e-6, 0),
    "sigmoid": (1e-5, 2e-38),
    "floor": (0, 0),
    "ceil": (0, 0),
    "rint": (0, 0),
    "abs": (0, 0),
}


def test_the_maths_is_as_accurate_as_the_manual_says(torch, vendor):
    sizes = torch.cat([10 ** (torch.rand(500) * 36 - 30), torch.rand(500) * 4])
    x = torch.cat([sizes, -sizes, torch.tensor([0, 1, 2.5, torch.inf, -torch.inf, torch.nan])])
    out = torch.zeros(len(FUNCTIONS), len(x))
    stores = (f"store(out({row}, i), {name}(load(x(i))));" for row, name in enumerate(FUNCTIONS))
    body = "const auto i = arange<256>(256 * program_id());" + "".join(stores)
    kernel("x: const fp32[N]; out: fp32[_, N]", body)[8](x, out)
    for got, (name, (rtol, atol)) in zip(out, FUNCTIONS.items(), strict=True):
        exact = getattr(torch, name.replace("rint", "round"))(x.double())
        exact = torch.where(exact.float().isinf(), exact.float(), exact)
        torch.testing.assert_close(got.double(), exact, rtol=rtol, atol=atol, equal_nan=True)


def test_operators_follow_cpp_and_no_name_is_a_trap(torch, vendor):
    a, b = torch.randint(-20, 20, (2, 13), dtype=torch.int32)
    b[b == 0], out, seen = 3, torch.zeros(9, 13), torch.zeros(14, dtype=torch.int32)
    kernel(
        "a: const int32[13]; b: const int32[13]; out: fp32[9, 13]; seen: int32[14]; flag: bool",
        """const auto i = arange<13>(); const auto x = load(a(i)), y = load(b(i));
        auto sums = zeros<13>(); sums += x; sums *= 0.5; sums -= i;
        store(out(0, i), sums);
        store(out(1, i), x / y + 100 * (x % y));
        store(out(2, i), where((x < y) & ~(x == 0) || !flag, -x, (x << 2) ^ y));
        store(out(3, i), clamp(x * 0.25, -1, 2.5) + minimum(x, y) + abs(y) + cdiv(i, 4));
        store(out(4, i), bitcast<fp32>(bitcast<uint32>(cast<fp32>(x)) | 0x80000000u));
        store(out(5, i), map([&](int64 at) { return a.element(at); }, i) + fma(x, y, 1));
        const int table[2][2] = {{1, 2}, {3, 4}};
        store(out(6, i), clamp(2.75, 0., 6.) + table[1][0] + sizeof(0.1) + exp(2) + widen(1));
        store(out(7, i), largest<int16> + largest<e4m3fnuz> + (FAST ? 1 : 2));
        auto total = zeros<4>();
        for (const auto part : range<4>(1, 13)) total += load(a(part));
        store(out(8, i), sum(total));
        for_each([&](int64 at) { seen.element(at) += 1; }, i);""",
        helpers="WS_INLINE int exp(int x) { return 10 * x; }"
        "WS_INLINE int widen(int x) { return x; }",
        FAST=True,
    )[1](a, b, out, seen, True)
    i, quotient = torch.arange(13), a.div(b, rounding_mode="trunc")
    expected = [
        a * 0.5 - i,
        quotient + 100 * a.fmod(b),
        torch.where((a < b) & (a != 0), -a, (a * 4) ^ b),
        (a * 0.25).clamp(-1, 2.5) + a.minimum(b) + b.abs() + (i + 3) // 4,
        -a.abs(),
        a + a * b + 1,
        torch.full((13,), 2.75 + 3 + 4 + 20 + 1),
        torch.full((13,), 32767 + 240 + 1),
        a[1:].sum().expand(13),
    ]
    assert torch.equal(out, torch.stack([it.float() for it in expected]))
    assert seen.tolist() == [1] * 13 + [0]


def test_e5m2_rounds_as_pytorch_does_but_saturates(torch, vendor):
    x = torch.arange(1 << 16, dtype=torch.int32).short().view(torch.half).float() * (1 + 2**-20)
    x = torch.cat([x[::7], torch.arange(256, dtype=torch.int16).mul(128).view(torch.half)])
    out = torch.zeros(len(x), dtype=torch.float8_e5m2)
    body = "const auto i = arange<2048>(2048 * program_id()); store(out(i), load(x(i)));"
    kernel("x: const fp32[N]; out: e5m2[N]", body)[5](x, out)
    expected = x.clamp(-57344, 57344).to(out.dtype).float()
    torch.testing.assert_close(out.float(), expected, rtol=0, atol=0, equal_nan=True)


def test_random_numbers_are_philox(torch, vendor):
    words, floats = torch.zeros(3, dtype=torch.int64), torch.zeros(2, 8192)
    kernel(
        "words: int64[3]; floats: fp32[2, 8192]",
        """store(words(0), randint(0, 0));
        store(words(arange<2>(1)), randint(7, arange<2>(1ll << 32)));
        for (const auto i : range<512>(0, 8192)) {
          store(floats(0, i), rand(5, i)); store(floats(1, i), randn(5, i));
        }""",
    )[1](words, floats)

    def philox(key, offset):
        counter = [offset % 2**32, offset >> 32, 0, 0]
        for turn in range(10):
            (h0, l0), (h1, l1) = (
                divmod(0xD2511F53 * counter[0], 2**32),
                divmod(0xCD9E8D57 * counter[2], 2**32),
            )
            k0, k1 = (key + turn * 0x9E3779B9) % 2**32, turn * 0xBB67AE85 % 2**32
            counter = [h1 ^ counter[1] ^ k0, l1, h0 ^ counter[3] ^ k1, l0]
        return counter[0]

    # The first is Random123's known answer for a key and counter of zeros.
    assert words.tolist() == [0x6627E8D5, philox(7, 2**32), philox(7, 2**32 + 1)]
    uniform, normal = floats
    assert 0 <= uniform.min() and uniform.max() < 1
    moments = torch.stack([uniform.mean(), uniform.var() * 12, normal.mean(), normal.var()])
    torch.testing.assert_close(moments, torch.tensor([0.5, 1, 0, 1]), atol=0.05, rtol=0)


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "bfloat16"])
def test_atomics_on_tiles_lose_nothing(torch, vendor, dtype):
    values = torch.randint(-3, 4, (3, 40)).to(getattr(torch, dtype))
    ids, out = torch.randint(-1, 6, (3, 40)), torch.zeros(3, 5, dtype=values.dtype)
    kernel(
        "values: const T[3, 40]; ids: const int64[3, 40]; out: T[3, 5]",
        """const auto i = arange<40>(); const auto at = load(ids(program_id(), i));
        const auto v = load(values(program_id(), i));
        atomic_add(out(0, at), v, i != 3); atomic_max(out(1, at), v); atomic_min(out(2, at), v);""",
        T="dtype",
    )[3](values, ids, out)
    of_bins = values.float() * (ids == torch.arange(5)[:, None, None])
    added = (of_bins * (torch.arange(40) != 3)).sum((1, 2))
    assert torch.equal(
        out.float(), torch.stack([added, of_bins.amax((1, 2)), of_bins.amin((1, 2))])
    )


def test_an_atomic_on_one_element_is_the_blocks_and_makes_a_lock(torch, vendor):
    state, total = torch.tensor([0, 0, 0, -1, 0], dtype=torch.int32), torch.zeros(300)
    tickets, before = torch.zeros(6, dtype=torch.int32), torch.zeros(6, 2, dtype=torch.int32)
    counts = torch.zeros(2, dtype=torch.int32)
    kernel(
        "state: int32[5]; total: fp32[300]; tickets: int32[6];"
        "counts: int32[2]; before: int32[6, 2]",
        """store(tickets(program_id()), atomic_add(state(1), 1));
        while (atomic_cas(state(0), 0, 1) != 0) {}
        store(total(arange<300>()), load(total(arange<300>())) + 1);
        atomic_xchg(state(0), 0);
        atomic_or(state(2), 1 << program_id()); atomic_and(state(3), ~(1 << program_id()));
        atomic_xor(state(4), program_id());
        store(before(program_id(), arange<2>()), atomic_add(counts(arange<2>()), 1));""",
    )[6](state, total, tickets, counts, before)
    assert state.tolist() == [0, 6, 63, -64, 1] and total.eq(6).all()
    assert [sorted(it.tolist()) for it in (tickets, *before.T)] == [list(range(6))] * 3


def test_optional_tensors_and_choices_and_tensors_of_no_dimensions(torch, vendor):
    scale = warpsmith.Kernel.from_source("""/* warpsmith
format = 2
kernel = "scale"
[parameters]
MODE = { type = "choice", one_of = ["add", "subtract"], default = "add" }
[arguments]
x = "Tensor<fp32>[N]"
bias = "Tensor<const fp32>[N]?"
factor = "Tensor<const fp32>[]?"
*/
WS_KERNEL {
  const auto i = arange<8>();
  const auto shift = MODE.add ? load(bias(i)) : -load(bias(i));
  store(x(i), load(x(i)) * load(factor(), true, 1) + shift + (bias ? 100 : x.size(0)));
}""")
    x, bias = torch.ones(2, 5)
    scale[1](x, None, None)
    assert x.eq(6).all()
    scale[1](x, bias, torch.tensor(3.0), MODE="subtract")
    assert x.eq(117).all()
