"""The rule that picks a token's experts."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Router:
    """The rule that picks experts. Ids are distinct, best first; a tie goes to the lower id.

    Attributes:
        scoring: Softmax over all experts then top-k; top-k then softmax; a sigmoid of each; or the
            square root of each one's softplus.
        bias: [experts], added to the scores for choosing only.
        groups: Equal groups of experts, of which only the best `top_groups` are chosen from.
        renormalize: Whether a token's weights are divided by their sum.
        scale: Multiplies the weights, last of all.
        expert_scales: [experts], each of which multiplies its expert's weight, as in Gemma 4.
        table: int32 [vocabulary, top_k], the experts of each token id, as in DeepSeek-V4's first
            layers. The scores then give only the weights, and calls need `token_ids`.
    """

    scoring: Literal["softmax", "top_k_softmax", "sigmoid", "sqrt_softplus"]
    top_k: int
    _: KW_ONLY
    bias: Tensor | None = None
    groups: int = 1
    top_groups: int = 1
    renormalize: bool = False
    scale: float = 1.0
    expert_scales: Tensor | None = None
    table: Tensor | None = None

    def __post_init__(self) -> None:
        for name in ("top_k", "groups", "top_groups"):
            value = getattr(self, name)
            if not isinstance(value, int) or not 1 <= value <= 32:
                raise ValueError(f"{name}: must be a whole number from 1 to 32, not {value!r}")
