"""All-reduce, all-gather, reduce-scatter and a barrier."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from . import _native
from ._calls import calls, is_compiling
from ._group import Group, require_group
from ._links import link
from ._torch import Operand, require_counts, torch, values_of

if TYPE_CHECKING:
    from torch import Tensor, dtype


class Collectives:
    """One rank's collectives. Making them loads every kernel, so no later call compiles.

    All ranks make the same calls in the same order, and one rank's calls must not overlap on the
    device: for two streams at once, make two of these. Tensors are contiguous. Those of
    `Group.zeros` are faster when large, and must then be the same part of the same tensor on every
    rank. Every rank gets the same bits.

    Args:
        dtypes: What will be summed: bfloat16, float16, float32, int32, uint8, float8_e4m3fn,
            float8_e4m3fnuz or "e4m3b15".
        accumulation: What a running sum of floats is rounded to.
        scratch_bytes: The most device memory to take. Messages may be larger.
        table: A tuning table in MSCCL++'s format, such as `warpsmith bench collective` writes.
        algorithm: One for every all-reduce, such as "packet".
        sms: The most multiprocessors to use.
        norm: Also loads the kernels of `all_reduce_norm`. The ranks must be on one node.
    """

    def __init__(
        self,
        group: Group,
        dtypes: Sequence[dtype | str] = ("bfloat16", "float16", "float32"),
        *,
        accumulation: Literal["float32", "float16", "native"] = "float32",
        scratch_bytes: int = 128 << 20,
        table: str | os.PathLike[str] | None = None,
        algorithm: str | None = None,
        sms: int | None = None,
        norm: bool = False,
    ) -> None:
        require_counts(1, scratch_bytes=scratch_bytes, sms=1 if sms is None else sms)
        listed = [dtypes] if isinstance(dtypes, (str, torch().dtype)) else dtypes
        settings = {
            "dtypes": [str(element) for element in listed],
            "accumulation": str(accumulation),
            "scratch_bytes": scratch_bytes,
            "table": table,
            "algorithm": algorithm,
            "sms": sms,
            "norm": norm,
        }
        self._group = require_group(group)
        self._native = _native.Collectives(group._native, group._like, settings)
        self._link = link(self, group._like)

    @property
    def scratch_bytes(self) -> int:
        """The device memory that this rank's collectives hold."""
        return self._native.scratch_bytes()

    def all_reduce(
        self, input: Tensor, *, out: Tensor | None = None, dtype: str | None = None
    ) -> Tensor:
        """The sum of all ranks' `input`, in its place unless `out` is given.

        `dtype` says what the bytes of uint8 tensors stand for, such as "e4m3b15".
        """
        out = input if out is None else out
        self._run("all_reduce", input, out, dtype)
        return out

    def all_reduce_norm(
        self,
        input: Tensor,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        *,
        weight_offset: float = 0.0,
        out: Operand | None = None,
    ) -> Operand:
        """Adds the sum of all ranks' `input` to `residual` in place, and gives that one's RMSNorm.

        It is one kernel, and needs `norm=True`.

        Args:
            input: bfloat16 or float16 [tokens, hidden]. hidden is a multiple of 8 up to 16384.
            weight: [hidden], of the same type.
            weight_offset: Is added to each weight, as Gemma adds 1.
            out: By default the result replaces `input`. With an FP8 pair it is quantised, by the
                one float32 scale that is given, or by scales that are written: [tokens, 1], or
                [tokens, ceil(hidden / 128)].
        """
        given, norm = input if out is None else out, (weight, float(eps), float(weight_offset))
        if is_compiling():
            calls().all_reduce_norm(
                self._link, None if given is input else input, residual, norm, given
            )
        else:
            self._native.all_reduce_norm(input, residual, norm, given)
        return given

    def all_gather(self, input: Tensor, *, out: Tensor | None = None) -> Tensor:
        """All ranks' `input`, of any type, joined along the first dimension.

        `input` may be its own part of `out`.
        """
        if out is None:
            first, *rest = values_of("input", input).shape or (1,)
            out = input.new_empty((first * self._group.size, *rest))
        if values_of("out", out).dtype != values_of("input", input).dtype:
            raise ValueError(f"out: must be {input.dtype}, not {out.dtype}")
        self._run("all_gather", input, out, None)
        return out

    def reduce_scatter(
        self, input: Tensor, *, out: Tensor | None = None, dtype: str | None = None
    ) -> Tensor:
        """This rank's part, along the first dimension, of the sum of all ranks' `input`.

        `out` may be that part of `input`.
        """
        if out is None:
            size, (first, *rest) = self._group.size, values_of("input", input).shape or (1,)
            if first % size:
                raise ValueError(f"input: must have a multiple of {size} rows, not {first}")
            out = input.new_empty((first // size, *rest))
        self._run("reduce_scatter", input, out, dtype)
        return out

    def barrier(self) -> None:
        """Later work on the stream waits until every rank has come here. The host does not wait."""
        if is_compiling():
            calls().barrier(self._link)
        else:
            self._native.barrier(self._group._like)

    def _run(self, name: str, input: Tensor, out: Tensor, dtype: str | None) -> None:
        if is_compiling():
            calls().collective(name, self._link, None if input is out else input, out, dtype)
        else:
            self._launch(name, input, out, dtype)

    def _launch(self, name: str, input: Tensor, out: Tensor, dtype: str | None) -> None:
        if name == "all_gather":
            known = _as_known("input", input), _as_known("out", out)
            self._native.all_gather(input, out, known, str(input.dtype))
        else:
            getattr(self._native, name)(input, out, dtype)


def _as_known(name: str, tensor: Tensor) -> Tensor:
    """The tensor, or its bytes if its type is not one of the usual."""
    if tensor.dtype in (torch().bfloat16, torch().float16, torch().float32):
        return tensor
    if not tensor.is_contiguous():
        raise ValueError(f"{name}: must be contiguous, not of strides {tensor.stride()}")
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch().uint8)
