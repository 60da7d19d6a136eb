"""Calling users' kernels, and the tiles of format 1."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import warpsmith
from language import EXAMPLES, example, kernel

TUTORIAL = EXAMPLES / "tutorial"
# The tutorial as it was written in that format.
FORMAT_1 = Path(__file__).parents[2] / "tests/data/format-1-tutorial"
TILES = warpsmith.Kernel(Path(__file__).with_name("tiles.cu"))


@pytest.fixture
def tutorial(torch):
    return example("tutorial/tutorial.py")


def test_the_tutorials_page_shows_its_files():
    page = (TUTORIAL.parents[1] / "docs/tutorial.md").read_text()
    sources = "".join(path.read_text() for path in TUTORIAL.glob("*.*"))
    lines = {line.strip() for line in sources.splitlines()}
    blocks = [it for it in page.split("```")[1::2] if it.startswith(("cpp", "python", "toml"))]
    shown = [line.strip() for block in blocks for line in block.splitlines()[1:]]
    assert shown and [line for line in shown if line not in lines] == []


@pytest.mark.parametrize(
    ("dtype", "out_dtype", "columns", "step", "n", "offsets", "threads", "others"),
    [
        ("bfloat16", "float32", 1200, 1, 1024, (0, -8, 5), 128, (3, 257)),
        ("bfloat16", "float16", 1200, 1, 1024, (-8, 4), 64, (-3,)),
        ("float16", "bfloat16", 781, 1, 640, (0,), 1024, (0, 3)),
        ("int64", "int32", 50, 2, 37, (-3,), 192, (-3,)),
        ("float8_e4m3fn", "float16", 48, 1, 20, (0, 1), 128, (0, 17)),
    ],
)
def test_tiles_mask_convert_and_reduce(
    torch, target, dtype, out_dtype, columns, step, n, offsets, threads, others
):
    x = (torch.randn(2, 3, columns * step) * 4).round().to(getattr(torch, dtype))[..., ::step]
    # The grid has a row more than the tensors do.
    grid = columns // n + 1, 4, 2
    for offset, other in itertools.product(offsets, others):
        whole = torch.full((2, 4, columns + 16), -77, dtype=getattr(torch, out_dtype))
        facts = torch.full((2, 4, grid[0], 4), torch.nan)
        TILES[grid](x, whole[:, :3, 8:-8], facts.view(-1, 4), offset, other, N=n, THREADS=threads)

        places = torch.arange(grid[0] * n) + offset
        inside = (places >= 0) & (places < columns)
        values = torch.full((2, 4, len(places)), float(other))
        values[:, :3, inside] = x.float()[..., places[inside]]
        expected = torch.full_like(whole, -77)
        results = 2 * values - (places - offset) % n
        expected[:, :3, places[inside] + 8] = results[:, :3, inside].to(whole.dtype)
        assert torch.equal(whole, expected)
        tiles = values.view(2, 4, -1, n)
        maths = torch.arange(2, 6).sqrt()[:, None] + torch.arange(2, 4).log()[:, None, None]
        each = tiles.sum(-1), tiles.amax(-1), tiles.amin(-1), maths.expand(2, 4, grid[0])
        torch.testing.assert_close(facts, torch.stack(each, -1))


@pytest.mark.parametrize("tile", [(16, 48, 32), (96, 32, 96)])
def test_a_product_takes_any_strides_and_edges(torch, target, tile):
    (m, n, k), options = tile, {"dtype": torch.float16}
    a, b = torch.randn(101, 100, **options), torch.randn(100, 53, **options).T
    whole = torch.full((102, 54), torch.nan, **options)
    matmul = warpsmith.Kernel(FORMAT_1 / "matmul.cu")
    matmul[-(-101 // m), -(-53 // n)](a, b, whole[:-1, :-1], slope=1, M=m, N=n, K=k)
    torch.testing.assert_close(
        whole[:-1, :-1], (a.float() @ b.float().T).half(), atol=1e-3, rtol=1e-3
    )
    assert whole[-1].isnan().all() and whole[:, -1].isnan().all()


def test_a_wrong_call_says_what_is_right(torch, tutorial):
    add, x = tutorial.ADD, torch.ones(8)
    for call, kind, message in [
        (lambda: add(x, x, x), TypeError, r"kernel\[grid\]"),
        (lambda: add[1](x, x, BLOCK=64), TypeError, "arguments are x, y, out; it was given 2"),
        (lambda: add[1](x, x, x, y=x), TypeError, "^y: is given twice"),
        (lambda: add[1](x, x, [1.0]), TypeError, "^out: must be a tensor or a number, not list"),
        (lambda: add[1](x, x, x, BLOCK=1.5), TypeError, "^BLOCK: must be"),
        (lambda: add[1](x, x, x, BLOK=64), ValueError, '"BLOK"; it takes T or BLOCK'),
        (lambda: add[1](x, x, x), ValueError, "add.cu: parameter BLOCK is not set"),
        (lambda: add[1](x, x, x, BLOCK=64, T=torch.half), ValueError, "^x: must be fp16"),
        (lambda: add[1](x, x, x.view(1, 1, 1, 8)), ValueError, r"^out: must have the shape \[N\]"),
        (lambda: add[-1](x, x, x, BLOCK=1024), ValueError, "^grid: must be one to three"),
        (lambda: add[1, 70000](x, x, x, BLOCK=1024), ValueError, "^grid: may be at most"),
        (lambda: add[lambda p: p["N"]](x, x, x, BLOCK=1024), KeyError, "N"),
        (
            lambda: tutorial.ALL_REDUCE_NORM[1](x, x, x, 0),
            ValueError,
            "^x: must be a tensor with its group",
        ),
        (lambda: warpsmith.Kernel("none.cu"), ValueError, "none.cu: No such file"),
    ]:
        with pytest.raises(kind, match=message):
            call()
    add[0](x, x, x, BLOCK=1024)
    assert x.eq(1).all()


def test_another_librarys_tensors_need_no_pytorch(cpu, python):
    program = f"""
import sys, numpy, warpsmith
warpsmith.emulate("sm_90a")
x, out = numpy.arange(12, dtype="float32"), numpy.zeros(24, "float32")
warpsmith.Kernel({str(TUTORIAL / "add.cu")!r})[1](x, x, out[::2], BLOCK=numpy.int64(64))
a, product = numpy.ones((16, 64), "float16"), numpy.zeros((16, 16), "float16")
warpsmith.gemm(a, a, out=product)
print((out[::2] == 2 * x).all(), out[1::2].any(), (product == 64).all(), "torch" in sys.modules)
"""
    assert python(program) == "True False True False"


@pytest.mark.slow
def test_a_recorded_choice_ships_in_a_bundle(torch, python, tmp_path):
    program = f"""
import torch, warpsmith
device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cpu":
    warpsmith.emulate("sm_90a")
matmul = warpsmith.Kernel.from_source(open({str(TUTORIAL / "matmul.cu")!r}).read())
a, out = (torch.ones(16, n, dtype=torch.half, device=device) for n in (32, 16))
seen = []
matmul[lambda chosen: seen.append(chosen["BM"]) or 1](a, a, out, 0.0)
print(len(seen), seen[-1], out.eq(32).all().item())
"""
    manifest, bundle = tmp_path / "used.toml", tmp_path / "used.bundle"

    def environment(cache, **variables):
        return {**os.environ, "WARPSMITH_CACHE_DIR": str(tmp_path / cache), **variables}

    asked, chosen, is_right = python(program, environment("a", WARPSMITH_RECORD=manifest)).split()
    assert (asked, is_right) == ("4", "True")
    command = [sys.executable, "-m", "warpsmith", "prewarm", manifest, "--bundle", bundle, "--json"]
    assert json.loads(subprocess.check_output(command, env=environment("b")))["compiled"] == 3
    assert python(program, environment("c", WARPSMITH_BUNDLES=bundle)) == f"1 {chosen} True"


def test_an_output_that_overlaps_itself_is_refused(torch):
    add = warpsmith.Kernel(Path(__file__).parents[2] / "examples/tutorial/add.cu")
    x, one = torch.ones(64), torch.ones(1)
    with pytest.raises(ValueError, match="is written, so it must not overlap itself"):
        add[1](x, x, one.expand(64), BLOCK=64)
    add[1](one.expand(64), x, x, BLOCK=64)
    assert x.eq(2).all()


def test_no_length_makes_a_variant_in_format_1(torch):
    add = warpsmith.Kernel(FORMAT_1 / "add.cu")
    loaded = set()
    for length in (8, 3, 1, 0, 61):
        x, whole = torch.randn(64)[:length], torch.zeros(64)
        add[1](x, x, whole[:length], BLOCK=64)
        assert torch.equal(whole, torch.nn.functional.pad(2 * x, (0, 64 - length)))
        loaded.add(warpsmith.stats().compiled + warpsmith.stats().cached)
    assert len(loaded) == 1


def test_a_bucket_is_tuned_once(torch):
    fill = warpsmith.Kernel.from_source("""/* warpsmith
format = 2
kernel = "fill"
[parameters]
BLOCK = "int"
[arguments]
x = "Tensor<fp32>[N]"
[autotune]
buckets = ["N"]
configurations = [{ BLOCK = 64 }, { BLOCK = 256 }]
*/
WS_KERNEL {
  const auto own = x(arange<BLOCK>(BLOCK * program_id()));
  store(own, load(own) + 1);
}""")
    asked = []
    for length in (513, 700, 1024):
        x = torch.zeros(length)
        asked.clear()
        fill[lambda chosen: asked.append(1) or -(-len(x) // chosen["BLOCK"])](x)  # noqa: B023
        assert x.eq(1).all() and (length == 513 or len(asked) == 1)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_kernels_and_epilogues_are_traced_whole(torch, tutorial, backend):
    scale = kernel(
        "x: T[M, N]; bias: const T[N]?; factor: fp32; negates: bool",
        """const auto i = arange<N>();
        store(x(program_id(), i),
              (negates ? -factor : factor) * load(x(program_id(), i)) + load(bias(i)));""",
        T="dtype",
        N="int",
    )

    def model(a, b):
        hidden = tutorial.matmul(a + 1, b, 0.5)
        scale[lambda it: len(a) * it["N"] // 32](hidden, None, factor=0.25, negates=True, T=a.dtype)
        return warpsmith.gemm(hidden, b, epilogue=tutorial.RELU2(residual=hidden)) * 2

    compiled = torch.compile(model, fullgraph=True, backend=backend)
    b = torch.randn(32, 32).bfloat16()
    for rows in (5, 70, 140):
        a = torch.randn(rows, 32).bfloat16()
        assert torch.equal(compiled(a, b), model(a, b))


@pytest.mark.slow
def test_a_kernel_with_peers_is_traced_whole(torch, tutorial):
    (group,) = warpsmith.Group.of_threads([torch.empty(0).device])
    x, weight = group.zeros((3, 64), dtype=torch.float32).normal_(), torch.randn(64)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def normed(x):
        out = torch.empty_like(x)
        tutorial.all_reduce_norm(group, x, weight, out)
        return out

    torch.testing.assert_close(normed(x), torch.nn.functional.rms_norm(x, [64], weight, 1e-6))
