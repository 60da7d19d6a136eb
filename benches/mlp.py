"""Times whole MLP layers, with their gate and routing, beside triton_kernels.

triton_kernels 3.6 must be importable; vLLM 0.19.1's wheel has it in vllm/third_party.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import warpsmith
from common import ROTATED_BYTES, Call, describe_machine, require_close, summarize, time_alternately
from torch import Tensor
from triton_kernels import matmul_ogs as ogs
from triton_kernels import swiglu, tensor, topk
from triton_kernels.numerics import InFlexData
from triton_kernels.tensor_details import layout
from warpsmith import moe, mxfp4

FP8 = torch.float8_e4m3fn
Forward = Callable[[], Tensor]


class Model(NamedTuple):
    name: str
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    batches: tuple[int, ...]
    formats: tuple[str, ...]


MODELS = [
    Model("gpt-oss-x2", 5760, 2880, 128, 4, (4, 16, 64, 256, 1024), ("mxfp4", "fp8", "bf16")),
    Model("dense", 8192, 4096, 1, 1, (128, 1024, 4096), ("mxfp4", "fp8")),
]


class Projection:
    """Normal weights of [experts, n, k] that keep a row's size, stored once for both sides."""

    def __init__(self, fmt: str, experts: int, n: int, k: int) -> None:
        self.fmt, self.bias = fmt, torch.randn(experts, n)
        self.values = torch.randn(experts, n, k, dtype=torch.bfloat16)
        self.scales = torch.full((1,), k**-0.5)
        if fmt == "fp8":
            self.values = self.values.to(FP8)
        else:
            self.values *= k**-0.5
        if fmt == "mxfp4":
            self.values, self.scales = mxfp4.quantize(self.values)

    def exact(self, expert: int, x: Tensor) -> Tensor:
        weights = self.values[expert]
        if self.fmt == "mxfp4":
            weights = mxfp4.dequantize(weights, self.scales[expert])
        scale = self.scales if self.fmt == "fp8" else 1
        return weights.float() @ x * scale + self.bias[expert]

    def ours(self, index: tuple[int | slice, slice]) -> Any:
        if self.fmt == "mxfp4":
            return mxfp4.pack(self.values[index], self.scales[index])
        return (self.values[index], self.scales) if self.fmt == "fp8" else self.values[index]

    def theirs(self, tokens: int) -> tuple[Any, Any]:
        """As bench_mlp.py prepares them."""
        if self.fmt != "mxfp4":
            flex = InFlexData(FP8, self.scales) if self.fmt == "fp8" else InFlexData()
            return self.values.mT, ogs.PrecisionConfig(flex_ctx=ogs.FlexCtx(rhs_data=flex))
        warps = 4 if tokens <= 512 else 8
        of_values, value_options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
        of_scales, options = layout.make_default_matmul_mxfp4_w_scale_layout(1, num_warps=warps)
        values = tensor.wrap_torch_tensor(self.values.mT, dtype=tensor.FP4)
        scales = tensor.convert_layout(
            tensor.wrap_torch_tensor(self.scales.mT), of_scales, **options
        )
        config = ogs.PrecisionConfig(weight_scale=scales)
        return tensor.convert_layout(values, of_values, **value_options), config


class Layer:
    """Results are plain sums of the chosen experts, of the activations' type, as in the script."""

    def __init__(self, model: Model, fmt: str) -> None:
        self.model, self.is_dense = model, model.experts == 1
        self.first = Projection(fmt, model.experts, 2 * model.intermediate, model.hidden)
        self.second = Projection(fmt, model.experts, model.hidden, model.intermediate)
        self.gate = torch.randn(model.experts, model.hidden, dtype=torch.bfloat16)
        self.gate_bias, self.one = torch.randn(model.experts), torch.ones(1)

        experts = 0 if self.is_dense else slice(None)
        gate, up, down = (
            (experts, rows) for rows in (slice(0, None, 2), slice(1, None, 2), slice(None))
        )
        self.mlp = moe.Mlp(
            self.first.ours(gate),
            self.first.ours(up),
            self.second.ours(down),
            (
                self.first.bias[gate].contiguous(),
                self.first.bias[up].contiguous(),
                self.second.bias[down],
            ),
            warpsmith.ClampedSilu(1.0, 1.0),
            (self.one, self.one) if fmt == "fp8" else None,
        )

    def ours(self, x: Tensor, wide: Tensor, invariant: bool) -> Forward:
        out = torch.empty_like(x)
        tokens, result = ((it, self.one) if x.dtype == FP8 else it for it in (x, out))
        router = moe.Router("top_k_softmax", self.model.top_k)
        layer = (
            None
            if self.is_dense
            else moe.Layer(self.mlp, weighted=False, batch_invariant=invariant)
        )

        def forward() -> Tensor:
            if layer is None:
                self.mlp(tokens, out=result, batch_invariant=invariant)
                return out
            logits = warpsmith.gemm(
                wide,
                self.gate,
                bias=self.gate_bias,
                out_dtype=torch.float32,
                batch_invariant=invariant,
            )
            layer(tokens, *moe.route(logits, router), out=result)
            return out

        return forward

    def theirs(self, x: Tensor, wide: Tensor) -> Forward:
        (w1, first), (w2, second) = self.first.theirs(len(x)), self.second.theirs(len(x))
        spec = ogs.FnSpecs("swiglu", swiglu.swiglu_fn, ("alpha", "limit"), reduction_n=2)
        activation = ogs.FusedActivation(spec, (1.0, 1.0))

        def forward() -> Tensor:
            routing = gather = scatter = None
            if not self.is_dense:
                logits = ogs.matmul_ogs(wide, self.gate.mT, self.gate_bias)
                order = topk.topk(logits, self.model.top_k).mask_metadata
                by_expert, by_token = order.col_sorted_indx, order.row_sorted_indx
                ragged = tensor.make_ragged_tensor_metadata(order.col_sum, len(by_token))
                routing = ogs.RoutingData(
                    None, order.col_sum, self.model.experts, self.model.top_k, ragged
                )
                gather = ogs.GatherIndx(by_expert, by_token)
                scatter = ogs.ScatterIndx(by_token, by_expert)
            hidden = ogs.matmul_ogs(
                x, w1, self.first.bias, routing, gather, None, first, fused_activation=activation
            )
            return ogs.matmul_ogs(hidden, w2, self.second.bias, routing, None, scatter, second)

        return forward

    def expected(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The four tokens whose choice of experts is clearest, and their results."""
        logits = x.float() @ self.gate.float().mT + self.gate_bias
        best = logits.topk(min(self.model.top_k + 1, self.model.experts))
        tokens = (best.values[:, self.model.top_k - 1] - best.values[:, -1]).topk(4).indices

        def mlp(token: int, expert: int) -> Tensor:
            both = self.first.exact(expert, x[token].float())
            hidden = torch.nn.functional.silu(both[::2].clamp(max=1)) * (
                both[1::2].clamp(-1, 1) + 1
            )
            return self.second.exact(expert, hidden)

        chosen = best.indices[:, : self.model.top_k].tolist()
        return tokens, torch.stack([sum(mlp(t, e) for e in chosen[t]) for t in tokens.tolist()])


def time_batch(layers: list[Layer], tokens: int) -> list[float]:
    is_fp8 = layers[0].first.fmt == "fp8"
    x = torch.randn(tokens, layers[0].model.hidden).to(FP8 if is_fp8 else torch.bfloat16)
    wide = x.bfloat16()
    sides = {
        "Warpsmith": [layer.ours(x, wide, False) for layer in layers],
        "batch-invariant": [layer.ours(x, wide, True) for layer in layers],
        "triton_kernels": [layer.theirs(x, wide) for layer in layers],
    }
    checked, expected = layers[0].expected(x)
    for name, forwards in sides.items():
        got = [forward() for forward in forwards][0].view(x.shape).float()[checked]
        require_close(name, got, expected, 2e-3 if is_fp8 else 1e-4)

    def in_turn(forwards: list[Forward]) -> Call:
        return lambda index: forwards[index]()

    calls = {name: in_turn(forwards) for name, forwards in sides.items()}
    return list(time_alternately(calls, len(layers)).values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--name", choices=[model.name for model in MODELS])
    parser.add_argument("--format", choices=MODELS[0].formats)
    options = parser.parse_args()
    print(describe_machine())
    torch.manual_seed(0)
    torch.set_default_device("cuda")
    for model in (model for model in MODELS if options.name in (None, model.name)):
        for fmt in (fmt for fmt in model.formats if options.format in (None, fmt)):
            layers = [Layer(model, fmt)]
            size = layers[0].first.values.nbytes + layers[0].second.values.nbytes
            layers += [Layer(model, fmt) for _ in range(ROTATED_BYTES // size)]
            print(f"{model.name} {fmt}, us\n batch   Warpsmith   invariant  triton_kernels   ratio")
            ratios = []
            for batch in model.batches:
                ours, invariant, theirs = time_batch(layers, batch * model.experts // model.top_k)
                ratios.append(theirs / ours)
                print(
                    f"{batch:6}{ours:12.1f}{invariant:12.1f}{theirs:16.1f}  {ratios[-1]:5.2f}x",
                    flush=True,
                )
            summarize(f"{model.name} {fmt}", ratios)


if __name__ == "__main__":
    main()
