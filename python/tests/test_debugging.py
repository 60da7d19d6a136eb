"""What a kernel's author is told of a mistake."""

import re

import pytest
import warpsmith
from language import kernel, source

# Where `source` puts the first line of a body, if there is one argument and no parameter.
LINE = 11


@pytest.fixture(params=["sm_90a", "gfx942"])
def emulated(request, torch, cpu):
    warpsmith.emulate(request.param)


def test_print_shows_numbers_and_tiles(torch, vendor, capfd):
    kernel(
        "x: const bf16[2, 2]",
        """print("a %s", program_id(), 0.5, true);
        if (program_id() == 0) return;
        if (thread_index() == 5) print("b");
        sync_block();
        print("c", load(x(arange<2>(), arange<2>())), arange<2>(7));""",
        header="threads = 64",
    )[2](torch.tensor([[1, 2], [3, -0.25]]).bfloat16())
    assert capfd.readouterr().out.splitlines() == [
        "block (0, 0, 0), threads 0 to 63: a %s 0 0.5 true",
        "block (1, 0, 0), threads 0 to 63: a %s 1 0.5 true",
        "block (1, 0, 0), thread 5: b",
        "block (1, 0, 0), element [0, 0]: c 1.0 7",
        "block (1, 0, 0), element [0, 1]: c 2.0 8",
        "block (1, 0, 0), element [1, 0]: c 3.0 7",
        "block (1, 0, 0), element [1, 1]: c -0.25 8",
    ]


def test_a_failed_assertion_is_raised_and_the_device_goes_on(torch, vendor, capfd):
    checked = kernel(
        "x: const int32[N]",
        """assert(load(x(arange<8>())) >= 0);
        assert(N < 9, "too long");
        if (N > 8) print("", arange<128, 130>());""",
    )
    x = torch.tensor([1, 2, -3, 4, -5, 6, 7, 8, 9], dtype=torch.int32)
    message = rf"line {LINE}: `load.* >= 0` failed in block \(0, 0, 0\), element \[2\], and 1 more"
    with pytest.raises(AssertionError, match=message):
        checked[1](x[:8])
    checked[1](x[:2])
    with pytest.raises(AssertionError, match=f"line {LINE + 1}: `too long` failed in block"):
        checked[1](x.abs())
    assert capfd.readouterr().out.endswith("256 more were printed than the log holds\n")


def test_an_assertion_in_a_graph_is_raised_by_the_next_call(torch, gpu):
    checked, x = kernel("x: const fp32[]", "assert(load(x()) > 0);"), torch.tensor(0.0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        checked[1](x)
    graph.replay()
    with pytest.raises(AssertionError):
        checked[1](x + 1)


SHARED = "__shared__ int first[256], second[256]; const int i = thread_index();\n"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "\nx.element(0, 70) = 1;",
            r"indexes out of bounds, at x\[0, 70\]; its shape is \[3, 70\]",
        ),
        (
            SHARED
            + "second[i] = i; first[i + 200] = i; sync_block();"
            + "store(x(0, 0), first[201] + second[1]);",
            r"accesses byte \d+ of the shared array `first` out of bounds; it has 1024",
        ),
        (
            SHARED + "first[i] = i; x.element(0, i % 64) = first[(i + 64) % THREADS];",
            rf"of the shared array `first`, which thread \d+ has \w+ "
            rf"\(tested.cu, line {LINE + 1}\).*a race",
        ),
        (
            "const auto place = x(arange<8>(), range<32>(0, 64));\n"
            "for (auto outer : pipeline<2>(place)) for (auto inner : pipeline<2>(place)) {}",
            "starts a pipeline within another",
        ),
        (SHARED + "first[0] = i; sync_block(); store(x(0, 0), first[0]);", "has written .* a race"),
    ],
)
def test_the_emulator_names_a_fault_and_its_line(torch, emulated, body, message):
    with pytest.raises(warpsmith.Error, match=rf"\(tested.cu, line {LINE + 1}\) .*{message}"):
        kernel("x: int32[_, _]", body)[1](torch.zeros(3, 70, dtype=torch.int32))


def test_what_is_no_fault_on_a_gpu_is_none_on_the_emulator(torch, emulated):
    x = torch.zeros(2, dtype=torch.int32)
    body = "first[0] = 7; sync_block(); store(x(0), first[0] + 0 * (5 / load(x(1))));"
    kernel("x: int32[2]", SHARED + body)[1](x)
    assert x[0] == 7


def test_an_access_of_format_1_that_lands_in_another_tensor_is_caught(torch, emulated):
    overrun = warpsmith.Kernel.from_source("""/* warpsmith
format = 1
kernel = "overrun"
[arguments]
x = "Tensor<fp32>"
y = "Tensor<fp32>"
*/
#include "include/tile.cuh"
WS_KERNEL overrun({{arguments}}) { y(0, 0) = x(3, 5); }""")
    message = r"\(overrun.cu, line 9\) reads out of bounds, at x\[3, 5\]; its shape is \[3, 8\]"
    with pytest.raises(warpsmith.Error, match=message):
        overrun[1](*torch.zeros(2, 3, 8))


@pytest.mark.parametrize(
    ("body", "sentence"),
    [
        ("load(x(arange<4>())) + arange<8>();", "these tiles differ in shape"),
        ("store(x(arange<4>()), 1);", "this tensor is declared const"),
        ("load(x(0, 0));", "a tensor takes one index for each of its dimensions"),
        ("auto t = load(x(arange<4>())); t += 1;", "this tile's type cannot hold the value"),
        ("load(x(arange<4>()), 0.5);", "a load takes a mask first"),
        ("max(1.5, 2.5);", "max reduces one tile"),
        ("sum<1>(arange<4>());", "the tile has no such axis"),
        ("expf(1);", "only CUDA has this name"),
        ("dot(zeros<16, 32, bf16>(), zeros<16, 32, bf16>());", "dot takes M by K and K by N"),
    ],
)
def test_a_compile_error_starts_with_its_sentence(torch, vendor, body, sentence):
    with pytest.raises(warpsmith.Error) as raised:
        kernel("x: const bf16[N]", body)[1](torch.zeros(4).bfloat16())
    assert str(raised.value).splitlines()[1].startswith(f"tested.cu, line {LINE}: {sentence}")


@pytest.mark.parametrize(
    "body", ["narrow<bf16>(1, 2);", "lane_index();", "float4 v;", "atomicAdd(0, 1);"]
)
def test_internal_and_cudas_names_are_not_the_users(torch, vendor, body):
    with pytest.raises(warpsmith.Error, match="does not compile"):
        kernel("x: fp32[N]", body)[1](torch.zeros(4))


def test_a_call_that_breaks_the_header_is_refused(torch):
    arguments = "a: const T[M, K]; b: const T[N, K]; out: fp32[M, 2]; flag: bool"
    product, a, out = kernel(arguments, "", T="dtype", N="int"), torch.ones(3, 4), torch.ones(3, 2)
    for given, parameters, message in [
        ((a[0], a, out, True), {}, "a: must have the shape [M, K], not [4]"),
        (
            (a, a[:, :2], out, True),
            {},
            "b: must have the shape [N, K], where K is 4 as in a, not [3, 2]",
        ),
        ((a, a, a, True), {}, "out: must have the shape [M, 2], not [3, 4]"),
        ((a, a, out, True), {"N": 5}, "where N is 5 in this call"),
        ((a, a, out, 2), {}, "flag: must be true or false, not 2"),
        ((a, None, out, True), {}, "b: must be a tensor, not left out"),
        ((a.view(1, 1, 1, 3, 4), a, out, True), {}, "a: may have 4 dimensions, not 5"),
        ((a.double(), a, out, True), {}, "float64"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            product[1](*given, **parameters)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[N]", "", "argument x needs its dimensions"),
        ("[N]", "[1, 2, 3, 4, 5]", "may have 0 to 4 dimensions"),
        ("[N]", "[N / 2]", "an argument is int32"),
        ("[N]", "[x]", "has the extent x"),
        ("format = 2", "format = 1", "the type of argument x needs `format = 2`"),
        ("format = 2", "format = 3", "reads formats 1 and 2"),
        ("format = 2", "format = 2\nwarps = 3", "a power of two of warps"),
        ("format = 2", "format = 2\nwarps = 2\nthreads = 64", "not both"),
        ("format = 2", "format = 2\nshared_bytes = 8", "has no `shared_bytes`"),
        ("[parameters]", '[parameters]\nA = "float"', "unknown variant `float`"),
        ("WS_KERNEL {", "WS_KERNEL tested() {", "must define its kernel as WS_KERNEL {"),
        (
            "WS_KERNEL {",
            '#include "include/tile.cuh"\nWS_KERNEL {',
            "has the language without that",
        ),
        ("return;", "threadIdx.x;", f"line {LINE}: `threadIdx` is not for every target"),
    ],
)
def test_a_faulty_template_is_refused_by_its_cause(torch, old, new, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        text = source("x: fp32[N]", "return;").replace(old, new)
        warpsmith.Kernel.from_source(text)[1](torch.zeros(1))


def test_a_header_beside_the_kernel_is_of_its_dialect(torch, tmp_path, capfd):
    helper = 'WS_INLINE void tell() { print("size", sizeof(0.5), BLOCK); }'
    (tmp_path / "helper.cuh").write_text(helper)
    text = source("x: fp32[N]", "tell();", helpers='#include "helper.cuh"', BLOCK=3)
    (tmp_path / "own.cu").write_text(text)
    warpsmith.Kernel(tmp_path / "own.cu")[1](torch.zeros(1))
    assert capfd.readouterr().out.endswith(": size 4 3\n")


def test_too_much_shared_memory_is_refused_with_both_sizes(torch, vendor):
    body = "for (auto step : pipeline<2>(x(arange<512>(), range<128>(0, 1)))) {}"
    with pytest.raises(
        warpsmith.Error, match=r"it needs 26\d+ bytes of shared memory, and the target"
    ):
        kernel("x: const fp32[_, _]", body)[1](torch.zeros(1, 1))
