"""Times cold compiles, a layer's first call and a warm call's host time, beside DeepGEMM.

Each measurement runs in a new process with its own cache folders.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import warpsmith
from common import Pair, column_major, describe_machine, random_fp8
from gemm import DEEPSEEK
from warpsmith import moe

Figures = dict[str, float]


def seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def products(m: int, n: int, k: int) -> dict[str, Callable[[], object]]:
    import deep_gemm

    a, b = column_major(random_fp8((m, k), 1)), random_fp8((n, k), 128)
    out = torch.empty(m, n, dtype=torch.bfloat16, device="cuda")
    return {
        "Warpsmith": lambda: warpsmith.gemm(a, b, out=out),
        "DeepGEMM": lambda: deep_gemm.fp8_gemm_nt(a, b, out, compiled_dims="nk"),
    }


def cold_gemms() -> Figures:
    """The median first call, over every other dense shape for which that side had to compile."""
    firsts: dict[str, list[float]] = {"Warpsmith": [], "DeepGEMM": []}
    for shape in DEEPSEEK[::2]:
        for name, call in products(shape.m, shape.n, shape.k).items():
            first = seconds(call)
            if first > 0.05:
                firsts[name].append(first)
    return {name: statistics.median(times) for name, times in firsts.items()}


def cold_fused_layers() -> Figures:
    """Ours includes making the layer, which compiles the kernels of all smaller batches too."""
    from moe import MODELS, Case, one_rank, random_weights

    with one_rank():
        model = MODELS["deepseek-v3"]
        case = Case(model, 128, random_weights(model))
        exchange, peer = case.exchange(fused=True), case.peer()
        return {
            "Warpsmith": seconds(lambda: case.ours(exchange)(0)),
            "DeepGEMM": seconds(lambda: peer(0)),
        }


def small_layers() -> dict[str, Callable[[], object]]:
    """FP8 experts for one token that is routed already."""
    layer = moe.Layer(moe.Mlp.fused(random_fp8((8, 256, 256), 128), random_fp8((8, 256, 128), 128)))
    x, out = torch.randn(2, 1, 256, device="cuda").bfloat16()
    weights, ids = torch.rand(1, 8, device="cuda").topk(2)
    room = x.new_empty(layer.workspace_bytes(1, 2), dtype=torch.uint8)
    return {
        "layer": lambda: layer(x, ids, weights, out=out, workspace=room),
        "layer that allocates": lambda: layer(x, ids, weights),
    }


def host_times() -> Figures:
    """The work is so small that the GPU keeps up, and the queue never fills."""
    x = torch.ones(64, device="cuda")
    sides = products(16, 256, 256) | small_layers()
    sides["torch.add"] = lambda: torch.add(x, x, out=x)
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(21):
        for name, call in sides.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(200):
                call()
            times[name].append((time.perf_counter() - start) / 200)
    return {name: statistics.median(values) for name, values in times.items()}


def first_layer_call() -> Figures:
    """DeepSeek-V3's whole layer on 128 tokens: gate, routing, 256 experts and the shared one."""

    def mlp(*lead: int) -> moe.Mlp:
        def repeated(pair: Pair) -> Pair:
            return pair[0].repeat(*lead, 1, 1), pair[1].repeat(*lead, 1, 1)

        shapes = (2048, 7168), (2048, 7168), (7168, 2048)
        gate, up, down = (repeated(random_fp8(shape, 128, 0.01)) for shape in shapes)
        return moe.Mlp(gate, up, down)

    x, gate = (torch.randn(rows, 7168, device="cuda").bfloat16() for rows in (128, 256))
    bias = torch.zeros(256, device="cuda")
    router = moe.Router(
        "sigmoid", 8, bias=bias, groups=8, top_groups=4, renormalize=True, scale=2.5
    )
    experts, shared = mlp(256), mlp()
    took = seconds(lambda: moe.Layer(experts, shared=shared, gate=gate, router=router)(x))
    return {
        "seconds": took,
        "compiled": warpsmith.stats().compiled,
        "cached": warpsmith.stats().cached,
    }


MEASUREMENTS = {
    f.__name__: f for f in (cold_gemms, cold_fused_layers, host_times, first_layer_call)
}


def measure(function: Callable[[], Figures], cache: str) -> Figures:
    caches = {"WARPSMITH_CACHE_DIR": f"{cache}/ours", "DG_JIT_CACHE_DIR": f"{cache}/peer"}
    command = [sys.executable, __file__, function.__name__]
    output = subprocess.check_output(command, env={**os.environ, **caches}, text=True)
    return dict(json.loads(output.splitlines()[-1]))


def main() -> None:
    print(f"{describe_machine()}, {len(os.sched_getaffinity(0))} cores")
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "from a warm disk"):
            first = measure(first_layer_call, cache)
            kernels = f"{first['compiled']} kernels compiled, {first['cached']} cached"
            print(
                f"layer's first call, {state}: {first['seconds'] * 1e3:.1f} ms ({kernels})",
                flush=True,
            )
        host = measure(host_times, cache)
        listed = ", ".join(f"{name} {value * 1e6:.1f} us" for name, value in host.items())
        print(f"host time of a warm Python call: {listed}", flush=True)
        for name, cold in (("FP8 GEMM, median", cold_gemms), ("fused layer", cold_fused_layers)):
            ours, theirs = measure(cold, cache).values()
            listed = f"Warpsmith {ours:.2f} s, DeepGEMM {theirs:.2f} s"
            print(f"cold {name}: {listed}, {theirs / ours:.1f}x", flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(MEASUREMENTS[sys.argv[1]]()))
    else:
        main()
