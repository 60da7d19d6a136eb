"""A read-only table that is sharded over the ranks, and fetched from by index."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from . import _native
from ._allocate import padded
from ._group import Group, require_group
from ._pending import Pending
from ._torch import Operand, require_counts, values_of

if TYPE_CHECKING:
    from torch import Tensor, dtype

__all__ = ["Pending", "Table"]


class Table:
    """One rank's access to a table of zeros. Index `i` is row `i % rows` of rank `i // rows`.

    On one node a fetch is one-sided. On several it is collective: all ranks make it, each with the
    same number of indices.

    Args:
        rows: On each rank.
        columns: They make a multiple of 4 bytes.
        memory: Host memory that a node's ranks map, or each shard on its rank's GPU.
    """

    def __init__(
        self,
        group: Group,
        rows: int,
        columns: int,
        *,
        dtype: dtype,
        memory: Literal["host", "gpu"] = "host",
    ) -> None:
        require_counts(1, rows=rows, columns=columns)
        if memory not in ("host", "gpu"):
            raise ValueError(f"memory: must be host or gpu, not {memory!r}")
        self._like, self._columns, self._dtype = require_group(group)._like, columns, dtype
        self._native = _native.Table(
            group._native, group._like, str(dtype), (rows, columns), memory == "host"
        )

    def write(self, values: Tensor, *, first: int = 0) -> None:
        """Copies `values` over this rank's rows from `first` on.

        All ranks call it, each with any number of rows. It waits for their streams.
        """
        require_counts(0, first=first)
        self._native.write(first, values)

    def fetch(
        self,
        indices: Tensor,
        *,
        scales: Tensor | None = None,
        column_major: bool = False,
        out: Operand | None = None,
        invalid_indices: Tensor | None = None,
        sms: int | None = None,
    ) -> Operand:
        """The rows of `indices` [tokens, entries], side by side. The other ranks take no part.

        Args:
            scales: float32 or int32 [ranks x rows, words], whole on this rank. The result is then
                a pair, with the same entries of it.
            column_major: Lays those out as `gemm` reads them fastest.
            invalid_indices: One int32, increased by the number of indices that got zeros because
                they lie outside the table.
            sms: The most multiprocessors to use.
        """
        return self._start(indices, scales, column_major, out, invalid_indices, (sms, False))()

    def issue(
        self,
        indices: Tensor,
        *,
        scales: Tensor | None = None,
        column_major: bool = False,
        out: Operand | None = None,
        invalid_indices: Tensor | None = None,
        sms: int | None = None,
    ) -> Pending[Operand]:
        """The same beside later work on the current stream, until the result is called for."""
        return self._start(indices, scales, column_major, out, invalid_indices, (sms, True))

    def _start(
        self,
        indices: Tensor,
        scales: Tensor | None,
        column_major: bool,
        out: Operand | None,
        invalid: Tensor | None,
        manner: tuple[int | None, bool],
    ) -> Pending[Operand]:
        if values_of("indices", indices).dim() != 2:
            raise ValueError(
                f"indices: must have the shape [tokens, entries], not {list(indices.shape)}"
            )
        tokens, entries = indices.shape
        if out is None:
            out = indices.new_empty((tokens, entries * self._columns), dtype=self._dtype)
            if scales is not None:
                words = entries * values_of("scales", scales).shape[-1]
                if column_major:
                    out = out, padded(indices, (words, tokens), scales.dtype).mT
                else:
                    out = out, scales.new_empty((tokens, words))
        if isinstance(out, tuple) != (scales is not None):
            raise ValueError("out: must be a pair if there are scales, and else one tensor")
        both = None if scales is None else (scales, out[1])
        half = self._native.fetch((indices, values_of("out", out)), both, invalid, manner)
        return Pending(half, self._like, out, (self, indices, scales, invalid))
