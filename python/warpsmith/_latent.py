"""The projections around experts that are narrower than the tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ._weights import Weights

if TYPE_CHECKING:
    from torch import Tensor


class Latent(NamedTuple):
    """To the space in which the routed experts work, and back, as in Nemotron and Kimi K3.

    Attributes:
        down: [latent, hidden], in any format of weights.
        up: [hidden, latent].
        norm: [latent], the weight of an RMSNorm before `up`. That needs the experts' whole sum, so
            the results of layers that are parts no longer add up.
    """

    down: Weights
    up: Weights
    norm: Tensor | None = None
    epsilon: float = 1e-6
