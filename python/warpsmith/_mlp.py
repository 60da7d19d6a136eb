"""The weights of an expert, or of a dense MLP."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from . import _native
from ._activations import Activation
from ._allocate import new_workspace, result_type
from ._calls import calls, is_compiling
from ._torch import SCALE_BLOCK, Operand, Out, torch, values_of
from ._weights import Packed, Quantized, Weights

if TYPE_CHECKING:
    from torch import Tensor


class Mlp(NamedTuple):
    """The weights of `down(activation(gate(x), up(x)))`, as checkpoints store them.

    `gate` and `up` are [experts, intermediate, hidden] and `down` is [experts, hidden,
    intermediate]; shared experts and a dense MLP have no first dimension. FP8 weights are (values,
    scales) pairs, and other formats are packed by `mxfp4` or `formats`.

    Attributes:
        gate: None for an ungated MLP, `down(activation(up(x)))`. Its activation is "relu2", and the
            gate's bias is None too.
        biases: For each output channel of gate, up and down; float32, bfloat16 or float16.
        static_scales: For FP8 weights: the one float32 scale of the tokens and that of the hidden
            activations, which otherwise get a scale for each 1x128 block.
    """

    gate: Weights | None
    up: Weights
    down: Weights
    biases: tuple[Tensor | None, Tensor, Tensor] | None = None
    activation: Activation = "silu"
    static_scales: tuple[Tensor, Tensor] | None = None

    @classmethod
    def fused(
        cls,
        gate_up: Operand,
        down: Weights,
        *,
        up_first: bool = False,
        interleaved: bool = False,
        biases: tuple[Tensor, Tensor] | None = None,
        activation: Activation = "silu",
        static_scales: tuple[Tensor, Tensor] | None = None,
    ) -> Mlp:
        """From a matrix that holds the gate's rows and then up's, or both by turns.

        `biases` are those of `gate_up` and of `down`. Per-tensor scales may be [experts, 2], one
        for each half. Nothing is copied.
        """
        if isinstance(gate_up, (Packed, Quantized)):
            raise ValueError("gate_up: cannot be cut once it is packed; pack gate and up apart")
        values = values_of("gate_up", gate_up)
        if values.dim() < 2 or values.shape[-2] % 2:
            raise ValueError(f"gate_up: must have an even number of rows, not {list(values.shape)}")

        def cut(tensor: Tensor) -> list[Tensor]:
            axis = values.dim() - 2
            # The method of this name does not trace under a default device.
            halves = torch().unflatten(tensor, axis, (-1, 2) if interleaved else (2, -1))
            return list(halves.unbind(axis + interleaved))[:: -1 if up_first else 1]

        halves = cut(values)
        weights: list[Operand] = list(halves)
        if isinstance(gate_up, tuple):
            scales = gate_up[1]
            if values_of("scales of gate_up", scales).shape == (*values.shape[:-2], 2):
                parts = list(scales.unbind(-1))[:: -1 if up_first else 1]
            else:
                parts = (
                    cut(scales) if _scales_are_cut(values, scales, interleaved) else [scales] * 2
                )
            weights = list(zip(halves, parts, strict=True))
        three = None
        if biases is not None:
            if values_of("bias of gate_up", biases[0]).shape != values.shape[:-1]:
                raise ValueError(f"bias of gate_up: must have the shape {list(values.shape[:-1])}")
            gate, up = cut(biases[0])
            three = gate, up, biases[1]
        return cls(weights[0], weights[1], down, three, activation, static_scales)

    def workspace_bytes(self, tokens: int) -> int:
        """Bytes of workspace for calling it with up to `tokens`, or as many rows of each expert."""
        return _native.mlp_workspace_bytes(self, tokens)

    def __call__(
        self,
        x: Operand,
        *,
        counts: Tensor | None = None,
        expected_rows: int | None = None,
        out: Out | None = None,
        workspace: Tensor | None = None,
        batch_invariant: bool = False,
        sms: int | None = None,
    ) -> Out | Tensor:
        """The result of a dense MLP; or, with `counts`, of each expert on rows of its own.

        Args:
            counts: int32 [experts], the rows in use of `x` as [experts, rows, hidden]. The others
                are not written.
            expected_rows: An expert's usual count. It only guides the choice of tiles.

        The other arguments are those of a `Layer`.
        """
        if counts is None and expected_rows is not None:
            raise ValueError("expected_rows: applies only with counts")
        if out is None:
            values = values_of("x", x)
            out = values.new_empty(values.shape, dtype=result_type(values))
        if workspace is None and not is_compiling():
            workspace = new_workspace(x, self.workspace_bytes)
        options = sms, batch_invariant
        if counts is None:
            calls().mlp(self, x, out, workspace, options)
        else:
            calls().masked_mlp(self, x, (counts, expected_rows), out, workspace, options)
        return out


def _scales_are_cut(values: Tensor, scales: Tensor, interleaved: bool) -> bool:
    """Whether gate and up each have scales of their own."""
    axis = values.dim() - 2
    if scales.dim() <= axis or scales.shape[axis] == 1:
        return False
    rows = values.shape[axis]
    if scales.shape[axis] != rows and (interleaved or rows % (2 * SCALE_BLOCK)):
        raise ValueError(
            f"gate_up: has halves of {rows // 2} rows, so a block of its scales may cover both; "
            "give gate and up apart, each with its own scales"
        )
    return True
