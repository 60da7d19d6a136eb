"""Runs the experts of transformers' MoE models."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._gemm import Activation, ClampedSilu
from ._mlp import Mlp
from ._no_backward import without_backward
from ._torch import is_compiling
from .moe import Layer

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}


def register() -> None:
    try:
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    except ImportError as error:
        raise ImportError("experts_implementation needs transformers 5 or later") from error
    ALL_EXPERTS_FUNCTIONS.register("warpsmith", forward)


def forward(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Ids past the last expert, which stand for another rank's, add nothing."""
    activation = _activation(experts)
    if (dtype := experts.down_proj.dtype) not in (torch.bfloat16, torch.float16):
        raise ValueError(f"Warpsmith needs the model loaded as bfloat16 or float16, not {dtype}")

    def compute() -> Tensor:
        biases = None
        if experts.has_bias:
            biases = experts.gate_up_proj_bias.float(), experts.down_proj_bias.float()
        mlp = Mlp.fused(
            _matrices(experts, experts.gate_up_proj),
            _matrices(experts, experts.down_proj),
            interleaved=not getattr(experts, "is_concatenated", True),
            biases=biases,
            activation=activation,
        )
        return Layer(mlp)(x.to(dtype).contiguous(), ids, weights).to(x.dtype)

    return without_backward(compute, x, weights, experts.gate_up_proj, experts.down_proj)


def _activation(experts: Any) -> Activation:
    """What is not known is refused, as a guess would give wrong logits."""
    kind = type(experts).__name__
    if kind == "GptOssExperts":
        return ClampedSilu(experts.alpha, experts.limit)
    is_plain = experts._apply_gate.__name__ == "_default_apply_gate"
    if not is_plain or not getattr(experts, "has_gate", True):
        raise NotImplementedError(f"Warpsmith does not know how {kind} activates its experts")
    name = getattr(experts.act_fn, "__name__", type(experts.act_fn).__name__)
    if name not in _ACTIVATIONS:
        raise NotImplementedError(f"Warpsmith's experts have SiLU or GELU, not {name}")
    return _ACTIVATIONS[name]


def _matrices(experts: Any, parameter: Tensor) -> Tensor:
    """[experts, outputs, inputs] with contiguous rows.

    A transposed parameter gets the new order once. It keeps its shape and values, so nothing is
    held twice and later changes to it are seen.
    """
    matrices = parameter.mT if experts.is_transposed else parameter
    if matrices.stride(-1) == 1:
        return matrices
    if is_compiling() or (parameter.is_cuda and torch.cuda.is_current_stream_capturing()):
        return matrices.contiguous()
    with torch.inference_mode(parameter.is_inference()), torch.no_grad():
        parameter.data = (
            parameter.data.mT.contiguous().mT
            if experts.is_transposed
            else parameter.data.contiguous()
        )
    return _matrices(experts, parameter)
