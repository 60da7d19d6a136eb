"""The activations that take constants. The others go by their names alone."""

import math
from typing import Literal, NamedTuple, TypeAlias

__all__ = ["CappedSilu", "ClampedSilu", "LimitedSilu", "Situ"]


class ClampedSilu(NamedTuple):
    """As in gpt-oss: `g * sigmoid(alpha * g) * (u + 1)`, with g under `limit` and u within."""

    alpha: float = 1.702
    limit: float = 7.0

    @property
    def name(self) -> str:
        return "clamped_silu"


class LimitedSilu(NamedTuple):
    """As in DeepGEMM: `silu(g) * u`, with g under `limit` and u within."""

    limit: float

    @property
    def name(self) -> str:
        return "limited_silu"


class CappedSilu(NamedTuple):
    """As in Step: `silu(g) * u`, with the first under `limit` and the second within."""

    limit: float

    @property
    def name(self) -> str:
        return "capped_silu"


class Situ(NamedTuple):
    """As in Kimi K3: `soft(g, beta) * sigmoid(g) * soft(u, linear_beta)`.

    `soft(x, b)` is `b * tanh(x / b)`, and just x if b is infinite.
    """

    beta: float
    linear_beta: float = math.inf

    @property
    def name(self) -> str:
        return "situ"


Activation: TypeAlias = (
    Literal["silu", "gelu", "gelu_tanh", "relu2"] | ClampedSilu | LimitedSilu | CappedSilu | Situ
)

_WITH_CONSTANTS = {kind(1.0).name: kind for kind in (ClampedSilu, LimitedSilu, CappedSilu, Situ)}


def name_and_constants(activation: Activation) -> tuple[str, tuple[float, ...]]:
    return (activation, ()) if isinstance(activation, str) else (activation.name, tuple(activation))


def activation_of(name: str, constants: tuple[float, ...]) -> Activation:
    return _WITH_CONSTANTS[name](*constants) if constants else name  # type: ignore[return-value]
