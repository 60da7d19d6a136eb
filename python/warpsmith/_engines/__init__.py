"""The entry points that vLLM and SGLang call at start-up, in each of their processes.

Until the plug-in is asked for, they only teach the engine's flag our name, and import nothing that
the engine has not loaded already.
"""

from __future__ import annotations

import logging
import os
from importlib.metadata import version

NAME = "warpsmith"
SWITCH = "WARPSMITH_PLUGIN"
# The plug-ins reach into classes that change between minor releases.
RELEASES = {"vllm": ("0.26", "0.36"), "sglang": ("0.5.17", "1.0")}


def vllm() -> None:
    if _is_known("vllm"):
        from .vllm_start import start

        start()


def sglang() -> None:
    if _is_known("sglang"):
        from .sglang_start import start

        start()


def is_on() -> bool:
    value = os.environ.get(SWITCH, "")
    if value not in ("", "0", "1"):
        # SGLang would log any Exception and serve without us.
        raise SystemExit(f"{SWITCH} must be 0 or 1, not {value!r}")
    return value == "1"


def turn_on() -> None:
    """For the engine's flag. The workers that it starts later inherit the variable."""
    os.environ[SWITCH] = "1"


def logger(engine: str) -> logging.Logger:
    """A child of the engine's own, so that it has the same handlers and level."""
    return logging.getLogger(f"{engine}.{NAME}")


def is_release(found: str, release: str) -> bool:
    return f"{found.partition('+')[0]}.".startswith(f"{release}.")


def _is_known(engine: str) -> bool:
    found = version(engine)
    is_known = any(is_release(found, release) for release in RELEASES[engine])
    if is_on() and not is_known:
        logger(engine).warning(
            "Warpsmith stays off: its plug-in knows %s %s, and this is %s",
            engine,
            " and ".join(RELEASES[engine]),
            found,
        )
    return is_known
