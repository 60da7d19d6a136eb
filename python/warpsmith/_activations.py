"""The activations that take constants. The others go by their names alone."""

from typing import Literal, NamedTuple, TypeAlias

__all__ = ["ClampedSilu", "LimitedSilu"]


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


Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu2"] | ClampedSilu | LimitedSilu

_WITH_CONSTANTS = {kind(1.0).name: kind for kind in (ClampedSilu, LimitedSilu)}


def name_and_constants(activation: Activation) -> tuple[str, tuple[float, ...]]:
    return (activation, ()) if isinstance(activation, str) else (activation.name, tuple(activation))


def activation_of(name: str, constants: tuple[float, ...]) -> Activation:
    return _WITH_CONSTANTS[name](*constants) if constants else name  # type: ignore[return-value]
