"""Users' epilogues on the built-in GEMM, against the same GEMM without one."""

import json
import os
import subprocess
import sys

import pytest
import warpsmith
from language import EXAMPLES, epilogue
from warpsmith import formats, mxfp4

MIXED = epilogue(
    "residual: const T[GROUPS, _, N]; gains: const fp32[M]; shifts: const fp32[_]?; factor: fp32",
    """return acc * load(gains(rows)) * factor + load(residual(group, rows, columns)) +
           load(shifts(columns)) + where(columns % 2 == 0, rows, -1);""",
    T="dtype",
)


def operands(torch, fp8, kind, a, b):
    if kind == "bf16":
        return a.bfloat16(), b.bfloat16()
    if kind == "fp8":
        b = fp8.quantize(b)
        a = warpsmith.quantize(a.bfloat16().flatten(0, -2)), a.shape
        if a[0][0].dtype == torch.float8_e4m3fnuz:
            b = warpsmith.to_fnuz(b)
        return tuple(it.reshape(*a[1][:-1], -1) for it in a[0]), b
    if kind == "mxfp4":
        return a.bfloat16(), mxfp4.pack(*mxfp4.quantize(b.bfloat16()))
    codes = torch.randint(-(2**31), 2**31, (*b.shape[:-1], 32)).int()
    scales = torch.rand(*b.shape[:-1], 2).bfloat16() / 8
    return a.bfloat16(), formats.pack_int4(codes, scales, group_size=128)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "grouping", "rows"),
    [("bf16", "dense", 150), ("fp8", "ends", 9), ("mxfp4", "counts", 20), ("int4", "row_ids", 30)],
)
def test_an_epilogue_follows_any_format_and_grouping(torch, fp8, target, kind, grouping, rows):
    groups, n = 1 if grouping == "dense" else 2, 200
    a = torch.randn(*[groups] * (grouping == "counts"), rows, 256)
    a, b = operands(torch, fp8, kind, a, torch.randn(*[groups] * (groups > 1), n, 256))
    of_rows = (torch.arange(rows) >= 4).int() * (groups - 1)
    index = {"ends": [4, rows], "counts": [rows, rows], "row_ids": of_rows.tolist()}
    options = {grouping: torch.tensor(index[grouping]).int()} if groups > 1 else {}
    options.update(out_dtype=torch.float32, bias=torch.randn(*[groups] * (groups > 1), n))
    plain, gains, shifts = warpsmith.gemm(a, b, **options), torch.randn(rows), torch.randn(150)

    odd = torch.randn(groups, rows, n + 1).half()[..., 1:]
    for residual, given in [(odd, None), (odd.contiguous(), shifts)]:
        got = warpsmith.gemm(a, b, epilogue=MIXED(residual, gains, given, factor=0.5), **options)
        added = residual if grouping == "counts" else residual[of_rows, torch.arange(rows)]
        places = torch.where(torch.arange(n) % 2 == 0, torch.arange(rows)[:, None], -1)
        expected = plain * gains[:, None] * 0.5 + added + places
        expected[..., :150] += 0 if given is None else shifts
        torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.slow
def test_a_gated_epilogue_takes_the_activations_place_before_requantising(torch, fp8, target):
    joined = epilogue("", "return tanh(acc) * up + SHIFT;", header="gated = true", SHIFT=0)
    a, gate, up = (torch.randn(rows, 64).bfloat16() / 8 for rows in (40, 200, 200))
    kind = torch.float8_e4m3fnuz if target == "gfx942" else torch.float8_e4m3fn
    got = warpsmith.gemm(a, gate, up=up, epilogue=joined(SHIFT=1), out_dtype=kind)
    expected = (a.float() @ gate.float().T).tanh() * (a.float() @ up.float().T) + 1
    torch.testing.assert_close(fp8.dequantize(got, 1), expected, rtol=2**-4, atol=0)
    torch.testing.assert_close(got[1][:, 1] * torch.finfo(kind).max, expected[:, 128:].amax(1))
    with pytest.raises(ValueError, match="^up: is needed by the epilogue"):
        warpsmith.gemm(a, gate, epilogue=joined())


@pytest.mark.parametrize("rows", [1, 70, 333, 4100])
def test_the_result_may_replace_the_residual_at_any_size(torch, gpu, rows):
    relu2 = warpsmith.Epilogue(EXAMPLES / "tutorial/relu2.cu")
    a, b, out = (torch.randn(*it).bfloat16() for it in [(rows, 2048), (4104, 2048), (rows, 4104)])
    expected = (a.float() @ b.float().T + out).relu().square()
    warpsmith.gemm(a, b, out=out, epilogue=relu2(out))
    torch.testing.assert_close(out.float(), expected, rtol=2**-7, atol=1e-2)


def test_what_an_epilogue_cannot_do_is_refused(torch):
    a, relu2 = torch.ones(16, 64).bfloat16(), warpsmith.Epilogue(EXAMPLES / "tutorial/relu2.cu")

    def run(own, b=a):
        return warpsmith.gemm(a, b, epilogue=own)

    for call, kind, message in [
        (
            lambda: run(relu2(a)),
            ValueError,
            r"\[M, N\], where N is 16 as in the GEMM, not \[16, 64",
        ),
        (lambda: run(relu2()), TypeError, "arguments are residual; it was given 0"),
        (lambda: run(relu2), TypeError, "has been called"),
        (lambda: run(relu2(a[:, :16]), a.float()), ValueError, "does not apply to fp32 weights"),
        (lambda: run(epilogue("", "return acc - max(acc);")()), warpsmith.Error, "by element"),
        (lambda: epilogue("x: fp32[N]", "return acc;"), ValueError, "only reads"),
        (lambda: epilogue("", 'print("a"); return acc;'), ValueError, "cannot print"),
        (lambda: warpsmith.Kernel(EXAMPLES / "tutorial/relu2.cu"), ValueError, "as an Epilogue"),
        (lambda: warpsmith.Epilogue(EXAMPLES / "tutorial/add.cu"), ValueError, "is a kernel"),
    ]:
        with pytest.raises(kind, match=message):
            call()


@pytest.mark.slow
def test_an_epilogue_is_recorded_and_prewarmed(torch, python, tmp_path):
    path = EXAMPLES / "tutorial/relu2.cu"
    program = f"""
import torch, warpsmith
device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cpu":
    warpsmith.emulate("sm_90a")
a = torch.ones(16, 16, dtype=torch.bfloat16, device=device)
print(warpsmith.gemm(a, a, epilogue=warpsmith.Epilogue({str(path)!r})(a)).eq(288).all().item())
"""
    recorded, written = tmp_path / "used.toml", tmp_path / "written.toml"
    assert python(program, {**os.environ, "WARPSMITH_RECORD": recorded}) == "True"
    written.write_text(
        f'format = 1\n[[gemm]]\nn = 16\nk = 16\nmax_tokens = 16\nepilogue = "{path}"\n'
        'epilogue_parameters = { T = "bf16" }\n'
    )
    variables = {**os.environ, "WARPSMITH_CACHE_DIR": tmp_path / "cache"}
    command = [sys.executable, "-m", "warpsmith", "prewarm", "--json"]
    listed, used = (
        json.loads(subprocess.check_output([*command, it], env=variables))
        for it in (written, recorded)
    )
    assert listed["compiled"] > 0 and (used["compiled"], used["cached"]) == (0, 1)
