"""Turns the plug-in on in vLLM, by the variable or by `--moe-backend warpsmith`."""

from __future__ import annotations

from functools import cache, wraps
from typing import Any

from vllm.config import VllmConfig, kernel

from .._native import __version__
from . import NAME, is_on, turn_on


def start() -> None:
    # Release 0.26 has a closed list of back ends.
    if hasattr(kernel, "validate_moe_backend"):
        _admit_flag()
    if is_on():
        _hook_layers()


def _admit_flag() -> None:
    """vLLM's own way to add a name is to replace its platform, which another plug-in may need."""
    validate, set_defaults = kernel.validate_moe_backend, kernel.KernelConfig.set_platform_defaults

    @wraps(validate)
    def validate_others(moe_backend: str) -> None:
        if moe_backend != NAME:
            validate(moe_backend)

    @wraps(set_defaults)
    def take_flag(config: Any, *arguments: Any, **named: Any) -> None:
        if config.moe_backend == NAME:
            # The layers that we decline get vLLM's own choice.
            config.moe_backend = "auto"
            turn_on()
            _hook_layers()
        set_defaults(config, *arguments, **named)

    kernel.validate_moe_backend = validate_others
    kernel.KernelConfig.set_platform_defaults = take_flag


@cache
def _hook_layers() -> None:
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    # A graph from vLLM's cache names our ops, and is loaded before anything has been traced.
    from .. import _ops  # noqa: F401
    from .vllm_layers import take_over
    from .vllm_linear import hook_kernels

    get_method = RoutedExperts._get_quant_method

    @wraps(get_method)
    def get_our_method(layer: Any, *arguments: Any, **named: Any) -> Any:
        method = get_method(layer, *arguments, **named)
        take_over(layer, method)
        return method

    RoutedExperts._get_quant_method = get_our_method
    hook_kernels()
    _cache_graphs_apart()


def _cache_graphs_apart() -> None:
    """A graph that vLLM compiled and cached without us holds the padding of a stock back end.

    A graph also fixes who runs each dense layer, which depends on the kernels found at that start.
    """
    from .vllm_linear import declined

    name = "compile_factors" if hasattr(VllmConfig, "compile_factors") else "compute_hash"
    stock_key = getattr(VllmConfig, name)

    @wraps(stock_key)
    def our_key(config: Any, *arguments: Any, **named: Any) -> Any:
        key = stock_key(config, *arguments, **named)
        ours = f"{__version__}-{sorted(declined)}"
        return f"{key}-{NAME}-{ours}" if isinstance(key, str) else key | {NAME: ours}

    setattr(VllmConfig, name, our_key)
