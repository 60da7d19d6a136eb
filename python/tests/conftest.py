import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import warpsmith

# So that ranks which are streams of one GPU do not queue behind each other.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
os.environ.setdefault("GPU_MAX_HW_QUEUES", "32")


@pytest.fixture
def torch():
    """PyTorch, with a GPU as its default device, or else the CPU and an emulated Hopper."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    # Tracing differs under a default device, so the CPU is made one too.
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    if not torch.cuda.is_available():
        warpsmith.emulate("sm_90a")
    yield torch
    warpsmith.emulate(None)
    torch.set_default_device(None)
    torch.cuda.empty_cache()


@pytest.fixture
def gpu(torch):
    """For what the emulator cannot show, or would take too long over."""
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def cpu(torch):
    """For what needs the emulator, which a machine with a GPU may lack."""
    torch.set_default_device(None)
    try:
        warpsmith.emulate("gfx942")
    except warpsmith.Error as error:
        if not torch.cuda.is_available():
            raise
        pytest.skip(str(error))


@pytest.fixture
def fp8(torch):
    """Block quantisation written with PyTorch alone."""

    def spread(scales, shape, block_rows):
        wide = scales.repeat_interleave(block_rows, -2).repeat_interleave(128, -1)
        return wide[..., : shape[-2], : shape[-1]]

    def quantize(x, block_rows=128):
        *lead, rows, columns = x.shape
        padded = torch.nn.functional.pad(x.float(), (0, -columns % 128, 0, -rows % block_rows))
        blocks = padded.view(*lead, -1, block_rows, padded.shape[-1] // 128, 128)
        scales = blocks.abs().amax((-3, -1)).clamp(min=1e-10) / 448
        return (x / spread(scales, x.shape, block_rows)).to(torch.float8_e4m3fn), scales

    def dequantize(pair, block_rows=128):
        return pair[0].float() * spread(pair[1], pair[0].shape, block_rows)

    return SimpleNamespace(quantize=quantize, dequantize=dequantize)


@pytest.fixture
def calc_diff():
    """DeepGEMM's measure of difference, over everything or for each row."""

    def measure(got, expected, dim=None):
        got, expected = got.double(), expected.double()
        return 1 - 2 * (got * expected).sum(dim) / (got * got + expected * expected).sum(dim)

    return measure


@pytest.fixture
def python():
    """Runs a program in a new interpreter and returns what it printed."""

    def run(program, env=None):
        done = subprocess.run(
            [sys.executable, "-c", program], env=env, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture
def on_ranks(torch):
    """Runs `body(group)` on ranks that are threads, and returns their results.

    Nothing may wait for the whole GPU while a rank does. So bodies find their memory in the
    allocator's cache, and run no PyTorch kernel for the first time.
    """

    def run(count, body, device=None):
        device = torch.empty(0, device=device).device
        groups = warpsmith.Group.of_threads([device] * count)
        streams = [torch.cuda.Stream() if device.type == "cuda" else None for _ in groups]
        for stream in filter(None, streams):
            with torch.cuda.stream(stream):
                [
                    torch.empty(size, dtype=torch.uint8, device=device)
                    for size in (1 << 10, 64 << 20)
                ]
            torch.cuda.synchronize()

        def rank(group, stream):
            if stream is None:
                return body(group)
            with torch.cuda.stream(stream):
                result = body(group)
            stream.synchronize()
            return result

        with ThreadPoolExecutor(count) as pool:
            results = list(pool.map(rank, groups, streams))
        for group in groups:
            group.check()
        return results

    return run


def _on(*targets):
    @pytest.fixture(params=["gpu", *targets])
    def fixture(request, torch):
        request.getfixturevalue("gpu" if request.param == "gpu" else "cpu")
        if request.param != "gpu":
            warpsmith.emulate(request.param)
        return request.param

    return fixture


# Most of the kernel language knows a target only by the width of its warps.
vendor = _on("sm_90a", "gfx942")
target = _on("sm_90a", "sm_100a", "gfx942", "gfx950")
