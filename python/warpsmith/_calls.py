"""Whether a call goes to the native functions, or to the ops that torch.compile traces."""

from __future__ import annotations

import sys
from typing import Any

from . import _native


def is_compiling() -> bool:
    return "torch" in sys.modules and bool(sys.modules["torch"].compiler.is_compiling())


def calls() -> Any:
    """The native functions; or, under torch.compile, PyTorch ops that take the same arguments."""
    # Every call comes through here, so `is_compiling` is spelt out.
    if "torch" not in sys.modules or not sys.modules["torch"].compiler.is_compiling():
        return _native
    from . import _ops

    return _ops
