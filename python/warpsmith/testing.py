"""A pytest plug-in that runs a test on each emulated target, and on a real GPU if there is one.

Turn it on with `pytest_plugins = ["warpsmith.testing"]` in conftest.py.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from . import emulate
from ._torch import torch

if TYPE_CHECKING:
    from torch import device

__all__ = ["warpsmith_device"]

_GPU = "gpu"
_USUAL = f"{_GPU},sm_90a,sm_100a,gfx942,gfx950"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--warpsmith-targets",
        default=_USUAL,
        metavar="LIST",
        help="where tests that take warpsmith_device run (default: %(default)s)",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "warpsmith_device" in metafunc.fixturenames:
        targets = metafunc.config.getoption("warpsmith_targets").split(",")
        metafunc.parametrize("warpsmith_device", [it.strip() for it in targets], indirect=True)


@pytest.fixture
def warpsmith_device(request: pytest.FixtureRequest) -> Iterator[device]:
    """The PyTorch device for a test's tensors: a GPU, or the CPU while a target is emulated.

    Without a GPU that run is skipped. Without the emulator the others fail, so that a CI job cannot
    pass by running nothing.
    """
    if request.param == _GPU:
        if not torch().cuda.is_available():
            pytest.skip("needs a GPU")
        yield torch().device("cuda")
        return
    emulate(request.param)
    yield torch().device("cpu")
    emulate(None)
