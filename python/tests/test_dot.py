"""`dot` and `pipeline`, and the examples, against PyTorch."""

import pytest
from language import example, kernel


def close(torch, got, expected):
    """Small whole numbers multiply exactly."""
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def small(torch, *shape, dtype="bfloat16"):
    return torch.randint(-3, 4, shape).to(getattr(torch, dtype))


@pytest.mark.slow
def test_the_examples_match(torch, target, capsys):
    if target != "gpu" and torch.cuda.is_available():
        pytest.skip("the examples take the GPU")
    example("tutorial/tutorial.py").main(target)
    example("kernels/cases.py").main(target)
    assert capsys.readouterr().out.count("matches") == 16


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "tile", "warps", "stages", "flips"),
    [
        ("bfloat16", (64, 128, 64), 8, 3, (True, False)),
        ("float16", (128, 48, 32), 4, 2, (False, True)),
        ("float16", (16, 64, 48), 2, 1, (True, False)),
        ("float8_e4m3fn", (64, 64, 128), 4, 4, (False, True)),
        ("float8_e4m3fn", (64, 32, 32), 4, 2, (True, False)),
        ("float8_e5m2", (64, 16, 32), 4, 3, (False, False)),
    ],
)
def test_a_pipelined_product_of_any_operands(torch, target, dtype, tile, warps, stages, flips):
    left = "trans(x)" if flips[0] else "x", "a(1, 0, k, rows)" if flips[0] else "a(1, 0, rows, k)"
    right = "trans(y)" if flips[1] else "y", "b(columns, k)" if flips[1] else "b(k, columns)"
    product = kernel(
        "a: const T[_, _, _, _]; b: const T[_, _]; out: fp32[_, _]; depth: int32",
        f"""const auto rows = arange<M>(M * program_id(0)); const auto columns = arange<N>();
        const auto k = range<K>(0, depth); auto acc = accumulator<M, N>();
        for (auto [step, x, y] : pipeline<{stages}>({left[1]}, {right[1]}))
          dot({left[0]}, {right[0]}, acc);
        store(out(rows, columns), acc);""",
        header=f"warps = {warps}",
        T="dtype",
        **dict(zip("MNK", tile, strict=True)),
    )
    # The first sizes suit the copy engine, and the second are not aligned.
    for m, n, k in [(tile[0] + 16, tile[1], 5 * tile[2] + 16), (tile[0] - 3, tile[1] - 5, 67)]:
        a = small(torch, 2, 3, *((k, m) if flips[0] else (m, k)), dtype=dtype).transpose(0, 1)
        b = small(torch, *((n, k) if flips[1] else (k, n)), dtype=dtype)
        out = torch.full((m, n), torch.nan)
        product[2](a, b, out, k)
        x, y = a[1, 0].float(), b.float()
        close(torch, out, (x.T if flips[0] else x) @ (y.T if flips[1] else y))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "m"), [("float16", 64), ("bfloat16", 32), ("float8_e4m3fn", 128)]
)
def test_operands_in_registers_and_sums_that_are_read_in_between(torch, target, dtype, m):
    a, b = small(torch, m, 64, dtype=dtype), small(torch, 64, 64, dtype=dtype)
    out, largest = torch.full((3, m, 64), torch.nan), torch.zeros(64)
    kernel(
        "a: const T[M, 64]; b: const T[64, 64]; out: fp32[3, M, 64]; top: fp32[64]",
        """const auto r = arange<M>(); const auto c = arange<64>();
        const auto x = load(a(r, c)); const auto y = load(b(c, c));
        auto acc = accumulator<M, 64>();
        dot(x, y, acc);
        const auto first = acc;
        acc = acc * 2 + load(b(0, c));
        dot(cast<T>(clamp(first, -2, 2)), trans(y), acc);
        store(out(0, r, c), first); store(out(1, r, c), acc); store(out(2, r, c), cumsum<0>(acc));
        store(top(c), max<0>(acc));""",
        T="dtype",
        M="int",
    )[1](a, b, out, largest)
    first = a.float() @ b.float()
    second = 2 * first + b[0].float() + first.clamp(-2, 2) @ b.float().T
    close(torch, out, torch.stack([first, second, second.cumsum(0)]))
    close(torch, largest, second.amax(0))


@pytest.mark.slow
def test_a_pipeline_can_skip_break_be_empty_and_run_again(torch, target):
    a, b, out = small(torch, 64, 640), small(torch, 64, 640), torch.full((4, 2, 64, 64), torch.nan)
    kernel(
        "a: const bf16[64, K]; b: const bf16[64, K]; out: fp32[4, 2, 64, 64]",
        """const auto i = arange<64>();
        for (int turn = 0; turn < 4; ++turn) {
          auto acc = accumulator<64, 64>(); auto sums = zeros<64, 64>();
          const auto k = range<64>(64, 64 + 192 * turn);
          for (auto [step, x, y] : pipeline<4>(a(i, k), b(i, k))) {
            if (step.start == 320 && turn == 3) break;
            if (step.start != 128) dot(x, trans(y), acc);
            sums += x;
          }
          store(out(turn, 0, i, i), acc); store(out(turn, 1, i, i), sums);
        }""",
    )[1](a, b, out)
    x, y = (it.float().view(64, 10, 64) for it in (a, b))
    for got, steps in zip(out, ([], [1, 2, 3], [1, 2, 3, 4, 5, 6], [1, 2, 3, 4]), strict=True):
        used = [step for step in steps if step != 2]
        close(torch, got[0], x[:, used].flatten(1) @ y[:, used].flatten(1).T)
        close(torch, got[1], x[:, steps].sum(1))


@pytest.mark.slow
def test_a_pipeline_on_a_gpu_is_right_at_full_load(torch, gpu):
    cases = example("kernels/cases.py")
    for case, settings in [
        (cases.matmul(3000, 4104, 2056), [{"BN": 256}, {"BM": 64, "BN": 64, "STAGES": 2}]),
        (cases.attention(16, 2000, 64), [{"BN": 128}, {"BM": 64, "WARPS": 4}]),
        (cases.grouped(9000, 5, 1032, 1000), [{}, {"BN": 128, "STAGES": 3}]),
    ]:
        for parameters in settings * 5:
            case.reset()
            case.run(**parameters)
            case.check()
