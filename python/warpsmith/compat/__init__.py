"""Makes `import deep_ep` and `import deep_gemm` give Warpsmith, under their names.

Call `install()` first, or run `python -m warpsmith.compat SCRIPT ARGS...`.
"""

import os
import sys
from pathlib import Path

__all__ = ["install"]

_FOLDER = Path(__file__).with_name("modules")


def install() -> None:
    """Puts the stand-ins ahead of any installed package, here and in processes started later."""
    for name in ("deep_ep", "deep_gemm"):
        origin = getattr(sys.modules.get(name), "__file__", None)
        if origin is not None and _FOLDER not in Path(origin).parents:
            raise RuntimeError(f"{name} has been imported from {origin}; call install() before")
    folder = str(_FOLDER)
    sys.path[:] = [folder, *(path for path in sys.path if path != folder)]
    others = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    paths = [folder, *(path for path in others if path and path != folder)]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
