"""First use: threads, streams, graph capture, and machines with little installed."""

import os
import threading

import pytest
import warpsmith

pytestmark = pytest.mark.usefixtures("gpu")

PRODUCT = """
import torch, warpsmith
a, b = (torch.randn(rows, 72, device="cuda").bfloat16() for rows in (5, 40))
def check(out):
    assert (out - a.double() @ b.double().T).abs().max() < 0.2
    stats = warpsmith.stats()
    print(stats.compiled, stats.cached)
"""

CAPTURED = """
for _ in range(2):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = warpsmith.gemm(a, b)
    a.normal_()
    graph.replay()
    assert torch.equal(out, warpsmith.gemm(a, b))
check(out)
"""


def test_first_use_under_capture_cold_on_disk_and_loaded(torch, python, tmp_path):
    env = {**os.environ, "WARPSMITH_CACHE_DIR": str(tmp_path)}
    assert python(PRODUCT + CAPTURED, env) == "1 0"
    assert python(PRODUCT + CAPTURED, env) == "0 1"


def test_cold_needs_no_toolchain_and_warm_needs_no_compiler(torch, python, tmp_path):
    kept = {
        name: os.environ[name] for name in ("PYTHONPATH", "LD_LIBRARY_PATH") if name in os.environ
    }
    env = {**kept, "PATH": "", "WARPSMITH_CACHE_DIR": str(tmp_path)}
    program = PRODUCT + "check(warpsmith.gemm(a, b))"
    assert python(program, env) == "1 0"
    assert python(program, {**env, "WARPSMITH_NVRTC": str(tmp_path / "none")}) == "0 1"


def test_a_child_forked_after_import_can_use_the_gpu(torch, python):
    program = f"""
import os, sys, warpsmith
if os.fork() == 0:
    exec({PRODUCT + "check(warpsmith.gemm(a, b))"!r})
    sys.stdout.flush()
    os._exit(0)
print("status", os.wait()[1])
"""
    assert python(program).endswith("status 0")


def test_a_new_thread_runs_behind_a_slow_producer_on_its_side_stream(torch):
    a, b = torch.zeros(64, 256, dtype=torch.bfloat16), torch.ones(64, 256, dtype=torch.bfloat16)
    out, side = warpsmith.gemm(a, b), torch.cuda.Stream()
    a.fill_(0)
    torch.cuda.synchronize()
    still_running = []

    def call():
        with torch.cuda.stream(side):
            torch.cuda._sleep(500_000_000)
            a.fill_(1)
            warpsmith.gemm(a, b, out=out)
            still_running.append(not side.query())

    thread = threading.Thread(target=call)
    thread.start()
    thread.join()
    side.synchronize()
    assert still_running == [True]
    assert (out == 256).all()


def test_threads_that_want_one_kernel_build_it_once(torch):
    a, b = torch.ones(3, 88, dtype=torch.float16), torch.ones(56, 88, dtype=torch.float16)
    outs = torch.zeros(8, 3, 56, dtype=torch.float16)
    before = warpsmith.stats()
    # These threads have never touched CUDA, so they have no context of their own.
    threads = [
        threading.Thread(target=warpsmith.gemm, args=(a, b), kwargs={"out": out}) for out in outs
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    after = warpsmith.stats()
    assert after.compiled + after.cached == before.compiled + before.cached + 1
    assert (outs == 88).all()
