"""Turns the plug-in on in SGLang, by the variable or by `--moe-runner-backend warpsmith`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

from sglang.srt import server_args
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from . import NAME, is_on, turn_on

# SGLang refuses to make layers of some of these formats for the runner that our flag stands for.
_NOT_FOR_TRITON = (
    "awq",
    "awq_marlin",
    "compressed_tensors",
    "gptq_marlin",
    "modelopt_fp4",
    "modelopt_mixed",
)


def start() -> None:
    server_args.add_moe_runner_backend_choices([NAME])
    resolve = "resolve_once" if hasattr(server_args.ServerArgs, "resolve_once") else "__post_init__"
    HookRegistry.register(
        f"sglang.srt.server_args.ServerArgs.{resolve}", _take_flag, HookType.BEFORE
    )
    if is_on():
        _hook_layers()


def _take_flag(arguments: Any, *_: Any, **__: Any) -> None:
    for flag in ("moe_runner_backend", "speculative_moe_runner_backend"):
        if getattr(arguments, flag) == NAME:
            # The layers that we decline run on this. With "auto", SGLang gives some models a runner
            # that routes for itself; but only "auto" finds the runner for an all-to-all.
            has_all_to_all = arguments.moe_a2a_backend not in (None, "none", "auto")
            setattr(arguments, flag, "auto" if has_all_to_all else "triton")
            turn_on()
            _hook_layers()
            HookRegistry.apply_hooks()


@cache
def _hook_layers() -> None:
    layer = "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE"
    HookRegistry.register(f"{layer}.__init__", _make_layer, HookType.AROUND)


def _make_layer(make: Callable[..., None], layer: Any, *arguments: Any, **named: Any) -> None:
    from sglang.srt.layers.moe.utils import get_moe_runner_backend

    from .sglang_layers import choosing_its_own_runner, take_over

    quantization = named.get("quant_config")
    is_picky = quantization is not None and quantization.get_name() in _NOT_FOR_TRITON
    with (
        choosing_its_own_runner()
        if is_picky and get_moe_runner_backend().is_triton()
        else nullcontext()
    ):
        make(layer, *arguments, **named)
    take_over(layer)
