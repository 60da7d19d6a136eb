"""Random experts as checkpoints store them, and what a layer of them should give."""

from dataclasses import dataclass

import torch
import writers
from torch.nn import functional

EXPERTS, HIDDEN, INNER, TOP_K, TOKENS = 4, 128, 256, 2, 5
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def clamped(alpha, limit):
    def activation(gate, up):
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)

    return activation


def limited(limit):
    return lambda gate, up: functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def capped(limit):
    return lambda gate, up: functional.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)


def situ(beta, linear_beta):
    def soft(x, bound):
        return bound * torch.tanh(x / bound)

    return lambda gate, up: soft(gate, beta) * torch.sigmoid(gate) * soft(up, linear_beta)


def relu2(gate, _):
    """Ungated experts load their first matrix as the engines' w1."""
    return gate.relu().square()


def silu(gate, up):
    return functional.silu(gate) * up


def gelu(gate, up):
    return functional.gelu(gate) * up


def gelu_tanh(gate, up):
    return functional.gelu(gate, approximate="tanh") * up


@dataclass
class Matrix:
    """One projection of every expert. `real` is what `weight` and `scale` stand for."""

    weight: torch.Tensor
    scale: torch.Tensor | None
    bias: torch.Tensor
    real: torch.Tensor
    # Or each expert's tensors by name, as a library has written them.
    written: list[dict[str, torch.Tensor]] | None = None


def matrix(format, rows, columns, has_bias):
    shape = EXPERTS, rows, columns
    bias = torch.randn(EXPERTS, rows).bfloat16() * has_bias
    if format in ("bf16", "fp16"):
        weight = (torch.randn(shape) / columns**0.5).to(dtype_of(format))
        return Matrix(weight, None, bias, weight.float())
    if format in writers.CONFIGS:
        sizes = 0.5 + torch.rand(EXPERTS, 1, 1)
        matrices = (torch.randn(shape) * sizes / columns**0.5).bfloat16()
        written, real = zip(*(writers.write(format, it) for it in matrices), strict=True)
        return Matrix(None, None, bias, torch.stack(real), written)
    if format == "mxfp4":
        codes = torch.randint(16, shape)
        exponents = torch.randint(120, 124, (EXPERTS, rows, columns // 32))
        real = FP4[codes] * torch.exp2(exponents - 127.0).repeat_interleave(32, -1)
        return Matrix(
            (codes[..., ::2] | codes[..., 1::2] << 4).byte(), exponents.byte(), bias, real
        )
    tall, wide = {"block": (128, 128), "channel": (1, columns), "tensor": (rows, columns)}[format]
    weight = (30 * torch.randn(shape)).to(torch.float8_e4m3fn)
    scale = (0.3 + torch.rand(EXPERTS, rows // tall, columns // wide)) / 30 / columns**0.5
    real = weight.float() * scale.repeat_interleave(tall, 1).repeat_interleave(wide, 2)
    return Matrix(weight, scale.flatten() if format == "tensor" else scale, bias, real)


def dtype_of(format):
    return torch.float16 if format in ("fp16", "awq", "gptq") else torch.bfloat16


class Checkpoint:
    """The same on every rank, with a batch of tokens and their routing."""

    def __init__(self, format, activation=silu, has_bias=False, top_k=TOP_K, inner=INNER, seed=0):
        torch.manual_seed(seed)
        self.format, self.activation, self.dtype = format, activation, dtype_of(format)
        self.w1, self.w3 = (matrix(format, inner, HIDDEN, has_bias) for _ in range(2))
        self.w2 = matrix(format, HIDDEN, inner, has_bias)
        self.x = torch.randn(TOKENS, HIDDEN).to(self.dtype)
        self.ids = torch.rand(TOKENS, EXPERTS).topk(top_k).indices.int()
        self.weights = 0.2 + torch.rand(TOKENS, top_k)

    def by_expert(self):
        """Each tensor, after the engines' names for its parameter, projection and expert."""
        for shard, it in {"w1": self.w1, "w3": self.w3, "w2": self.w2}.items():
            stem = "w2" if shard == "w2" else "w13"
            if shard == "w3" and self.activation is relu2:
                continue
            if it.written:
                for expert, tensors in enumerate(it.written):
                    yield from (
                        (f"{stem}_{kind}", shard, expert, tensor)
                        for kind, tensor in tensors.items()
                    )
                continue
            tensors = {"weight": it.weight, "weight_scale": it.scale, "weight_scale_inv": it.scale}
            tensors["input_scale"] = torch.full([EXPERTS], 0.03)
            for kind, tensor in tensors.items():
                for expert in range(EXPERTS if tensor is not None else 0):
                    yield f"{stem}_{kind}", shard, expert, tensor[expert]

    def share_as_gpt_oss(self, rank, ranks, bias):
        """A tensor-parallel rank's parameters. The rows of gate and up alternate."""
        inner = self.w1.real.shape[1]
        share = -(-inner // 32 // ranks) * 32
        start, end = rank * share, min((rank + 1) * share, inner)
        tensors = {f"w2_{bias}": self.w2.bias * (rank == 0)}
        for field, kind in {"weight": "weight", "scale": "weight_scale", "bias": bias}.items():
            gate, up, down = (getattr(it, field) for it in (self.w1, self.w3, self.w2))
            if gate is not None:
                tensors[f"w13_{kind}"] = torch.stack([gate, up], 2)[:, start:end].flatten(1, 2)
            if gate is not None and field != "bias":
                per_column = inner // down.shape[2]
                tensors[f"w2_{kind}"] = down[..., start // per_column : end // per_column]
        return tensors

    def share_bytes(self, ranks):
        return sum(it.nbytes for it in self.share_as_gpt_oss(0, ranks, "bias").values())

    def expected(self, x=None, ids=None, weights=None):
        x = (self.x if x is None else x).float()
        ids = (self.ids if ids is None else ids).long()
        weights = self.weights if weights is None else weights

        def project(it, rows):
            return torch.einsum("tsk,tsnk->tsn", rows, it.real[ids]) + it.bias[ids]

        rows = x[:, None].expand(-1, ids.shape[1], -1)
        inner = self.activation(project(self.w1, rows), project(self.w3, rows))
        return torch.einsum("tsn,ts->tn", project(self.w2, inner), weights)

    def assert_near(self, got, expected=None):
        """Each element is within a share of its row's typical size."""
        expected = self.expected() if expected is None else expected
        # FP8 activations have three bits after the point, and are rounded twice.
        share = 0.2 if self.format in ("block", "channel", "tensor", "modelopt_fp8") else 0.03
        errors = (got.float() - expected).abs() / expected.square().mean(1, keepdim=True).sqrt()
        assert errors.max() <= share, (
            f"{self.format}: an element is off by {errors.max():.3f} of its row's size"
        )


def three_gpt_oss(inner):
    """Versions of one model."""
    return [Checkpoint("mxfp4", clamped(1.702, 7), True, inner=inner, seed=it) for it in range(3)]


def compressed_tensors(strategy):
    """The quantization_config of llm-compressor's FP8 checkpoints."""
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    weights = fp8 | {"strategy": strategy, "dynamic": False}
    tokens = fp8 | {"strategy": "token", "dynamic": True}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": tokens}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
        "ignore": [],
    }


BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
STATIC_FP8 = {"quant_method": "fp8", "activation_scheme": "static"}
