"""Operands, activations and MLPs as the plain lists that a PyTorch op can take, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ._gemm import Activation
from ._mlp import Mlp
from ._torch import Operand, Packed, Weights, pair

if TYPE_CHECKING:
    from torch import Tensor


def joined(values: Tensor, scales: Tensor | None) -> Operand:
    return values if scales is None else (values, scales)


class FlatWeights(NamedTuple):
    """Two tensors and three numbers for each matrix. The numbers are zeros unless it is packed."""

    tensors: Sequence[Tensor | None]
    packing: Sequence[int]

    @classmethod
    def of(cls, *matrices: Weights | None) -> FlatWeights:
        tensors: list[Tensor | None] = []
        packing: list[int] = []
        for matrix in matrices:
            if isinstance(matrix, Packed):
                tensors += [matrix.data, None]
                packing += [matrix.n, matrix.k, int(matrix.takes_fp8)]
            else:
                tensors += [None, None] if matrix is None else pair(matrix)
                packing += [0, 0, 0]
        return cls(tensors, packing)

    def matrix(self, index: int) -> Any:
        values, scales = self.tensors[2 * index : 2 * index + 2]
        n, k, takes_fp8 = self.packing[3 * index : 3 * index + 3]
        if values is None:
            return None
        return Packed(values, n, k, bool(takes_fp8)) if k else joined(values, scales)


def flat_activation(activation: Activation) -> tuple[str, list[float]]:
    return (
        (activation, []) if isinstance(activation, str) else ("", [float(it) for it in activation])
    )


def activation_of(name: str, constants: Sequence[float]) -> Any:
    return name or tuple(constants)


def flat_mlp(mlp: Mlp | None) -> tuple[list[Tensor | None], Sequence[int], str, list[float]]:
    if mlp is None:
        return [], [], "", []
    tensors, packing = FlatWeights.of(mlp.gate, mlp.up, mlp.down)
    extras = [*(mlp.biases or [None] * 3), *(mlp.static_scales or [None] * 2)]
    return [*tensors, *extras], packing, *flat_activation(mlp.activation)


def mlp_of(
    tensors: Sequence[Any], packing: Sequence[int], name: str, constants: Sequence[float]
) -> Mlp:
    gate, up, down = map(FlatWeights(tensors, packing).matrix, range(3))
    biases = None if tensors[6] is None else (tensors[6], tensors[7], tensors[8])
    scales = None if tensors[9] is None else (tensors[9], tensors[10])
    return Mlp(gate, up, down, biases, activation_of(name, constants), scales)
