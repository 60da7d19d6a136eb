"""SGLang can start a combine on another stream while the GEMM before it still runs.

Its forks of DeepGEMM and DeepEP then meet tile by tile, through a tensor of signals. The stand-ins
meet once, through an event that travels with that tensor.
"""

import torch
from torch import Tensor

from ._upstream import refuse

_ROWS_OF_A_SIGNAL, _RAISED = 64, 1


def raise_signals(signals: Tensor) -> tuple[int, int]:
    """Returns the rows that a signal stands for, and the value that it has once they are done."""
    signals.fill_(_RAISED)
    signals.warpsmith_event = (
        torch.cuda.current_stream().record_event() if signals.is_cuda else None
    )
    return _ROWS_OF_A_SIGNAL, _RAISED


def await_signals(signals: Tensor | None) -> None:
    if signals is None or not hasattr(signals, "warpsmith_event"):
        refuse("a combine that overlaps another library's GEMM")
    if signals.warpsmith_event is not None:
        torch.cuda.current_stream().wait_event(signals.warpsmith_event)
