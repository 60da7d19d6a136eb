"""Finds out what a module of transformers' experts computes, by running it on made-up weights."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ._activations import Activation, CappedSilu, ClampedSilu, LimitedSilu, Situ

# Flags of transformers whose steps the layer performs.
_PERFORMED = ("has_gate", "has_bias")
# A probe that passes any clamp.
_HUGE = 1e12


class Form(NamedTuple):
    """How the first GEMM's result becomes the second's rows."""

    activation: Activation
    interleaved: bool

    def apply(self, both: Tensor) -> Tensor:
        if self.activation == "relu2":
            return both.relu().square()
        gate, up = (both[..., ::2], both[..., 1::2]) if self.interleaved else both.chunk(2, -1)
        match self.activation:
            case ClampedSilu(alpha, limit):
                gate = gate.clamp(max=limit)
                return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)
            case LimitedSilu(limit):
                return functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
            case CappedSilu(limit):
                return functional.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)
            case Situ(beta, linear_beta):
                up = up if math.isinf(linear_beta) else linear_beta * torch.tanh(up / linear_beta)
                return beta * torch.tanh(gate / beta) * torch.sigmoid(gate) * up
            case "silu":
                return functional.silu(gate) * up
            case name:
                return functional.gelu(gate, approximate="none" if name == "gelu" else "tanh") * up


_forms: dict[tuple[object, ...], Form] = {}


def form_of(experts: Any) -> Form:
    """Raises NotImplementedError if they do anything else, as that would give wrong logits."""
    key = _fingerprint(experts)
    if key not in _forms:
        with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            _forms[key] = _probe(experts)
    return _forms[key]


def first_matrix(experts: Any) -> str:
    return "gate_up_proj" if experts.has_gate else "up_proj"


def _fingerprint(module: Any) -> tuple[object, ...]:
    """All but the weights' values that could change what it computes."""
    settings = [
        id(value) if callable(value) else value
        for value in vars(module).values()
        if isinstance(value, (int, float, str)) or callable(value)
    ]
    children = [_fingerprint(child) for child in module._modules.values() if child is not None]
    return type(module), *settings, *module._parameters, *module._buffers, *children


def _probe(experts: Any) -> Form:
    kind = type(experts).__name__
    for flag, is_set in vars(experts).items():
        if flag.startswith("has_") and flag not in _PERFORMED and is_set is True:
            raise NotImplementedError(f"{kind} has a step that Warpsmith does not perform: {flag}")

    generator = torch.Generator().manual_seed(0)
    double = _with_made_up_weights(experts, generator)
    steps = torch.arange(-8.0, 17.0).div(4).exp().double()
    values = torch.cat([-steps, steps, torch.tensor([-1e4, 1e4])])
    pairs = torch.cartesian_prod(values, values)
    # Two channels tell halves from turns.
    both = torch.cat([pairs, pairs.roll(7, 0)], 1)
    activate = double._apply_gate if experts.has_gate else double.act_fn
    expected = activate(both)
    for form in _candidates(activate) if experts.has_gate else [Form("relu2", False)]:
        got = form.apply(both)
        if expected.shape == got.shape and got.allclose(expected, 1e-5, 1e-6):
            break
    else:
        function = getattr(experts, "act_fn", experts)
        name = getattr(function, "__name__", type(function).__name__)
        raise NotImplementedError(
            "Warpsmith's experts have SiLU, also with limits, GELU, Situ or ungated squared ReLU, "
            f"not {name} as {kind} applies it"
        )
    if not _computes_only(form, double, generator):
        parts = {name for name, _ in experts.named_parameters() if "_proj" not in name}
        more = f", perhaps with {', '.join(sorted(parts))}" if parts else ""
        raise NotImplementedError(f"{kind} has a step that Warpsmith does not perform{more}")
    return form


def _candidates(activate: Callable[[Tensor], Tensor]) -> Iterator[Form]:
    def at(gate: float, up: float) -> float:
        return float(activate(torch.tensor([[gate, up]], dtype=torch.float64)).flatten()[0])

    def rounded(number: float) -> float:
        return float(f"{number:.7g}")

    functions: list[Activation] = ["silu", "gelu", "gelu_tanh"]
    small = 2**-7
    if at(small, small) != 0:
        limit = rounded(at(small, _HUGE) / at(small, small) * small)
        functions += [LimitedSilu(limit), CappedSilu(limit)]
    if (beta := rounded(at(_HUGE, small**3) / small**3)) > 0:
        linear_beta = rounded(at(_HUGE, _HUGE) / beta)
        functions.append(Situ(beta, linear_beta if linear_beta < _HUGE / 2 else math.inf))
    if 0 < (share := at(small, 0.0) / small) < 1:
        alpha, limit = math.log(share / (1 - share)) / small, at(small, _HUGE) / at(small, 0.0) - 1
        functions.append(ClampedSilu(rounded(alpha), rounded(limit)))
    return (Form(function, interleaved) for function in functions for interleaved in (False, True))


def _with_made_up_weights(module: Any, generator: torch.Generator) -> Any:
    """A double on the CPU. Its weights are views of short vectors, and so take no memory."""

    def made_up(tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        if not tensor.is_floating_point():
            return torch.zeros(tensor.shape, dtype=tensor.dtype)
        values = torch.randn(sum(tensor.shape) + 1, generator=generator, dtype=torch.float32)
        size = tensor.shape[-1] ** -0.5 if tensor.dim() > 2 else 1.0
        return (values * size).as_strided(tensor.shape, [1] * tensor.dim())

    double = copy.copy(module)
    # Hooks and a replaced forward belong to the real one.
    vars(double).update({name: {} for name in vars(module) if name.endswith("_hooks")})
    vars(double).pop("forward", None)
    vars(double).update(
        _parameters={name: made_up(it) for name, it in module._parameters.items()},
        _buffers={name: made_up(it) for name, it in module._buffers.items()},
        _modules={
            name: None if child is None else _with_made_up_weights(child, generator)
            for name, child in module._modules.items()
        },
    )
    return double


def _computes_only(form: Form, experts: Any, generator: torch.Generator) -> bool:
    """Whether the class's own forward is two GEMMs around the activation, summed by weight."""
    forwards = (vars(kind).get("forward") for kind in type(experts).__mro__)
    own = next((it for it in forwards if hasattr(it, "__wrapped__")), None)
    if own is None:
        return False

    def product(name: str, rows: Tensor, expert: int) -> Tensor:
        matrix = getattr(experts, name)[expert]
        bias = getattr(experts, f"{name}_bias")[expert] if experts.has_bias else 0
        return rows @ (matrix if experts.is_transposed else matrix.T) + bias

    count = len(experts.down_proj)
    count = min(count, getattr(experts, "num_experts", count))
    hidden, chosen = (
        experts.down_proj.shape[2 if experts.is_transposed else 1],
        sorted({0, count - 1}),
    )
    sizes = torch.tensor([[0.1], [1.0], [10.0], [300.0]], dtype=torch.float32)
    x = torch.randn(len(sizes), hidden, generator=generator, dtype=torch.float32) * sizes
    weights = torch.rand(len(x), len(chosen), generator=generator, dtype=torch.float32) + 0.25
    expected = sum(
        weights[:, slot, None]
        * product("down_proj", form.apply(product(first_matrix(experts), x, it)), it)
        for slot, it in enumerate(chosen)
    )
    got = inspect.unwrap(own)(experts, x, torch.tensor([chosen] * len(x)), weights)
    return bool(((got - expected).norm(dim=-1) <= 1e-3 * torch.norm(expected, dim=-1)).all())
