"""The plug-ins, inside the engines' own MoE layers. engines/ has the ranks' programs."""

import importlib.metadata
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from engines.offline import OFFLINE
from warpsmith import _engines

pytestmark = pytest.mark.slow

PROGRAMS = Path(__file__).with_name("engines")
TOOLCHAIN = Path(__file__).parents[2] / ".toolchain"
RELEASES = ["vllm-0.26", "vllm-0.36", "sglang-0.5", "sglang-1.0"]


def program_of(release):
    return PROGRAMS / f"{release.partition('-')[0]}_user.py"


def cases_of(release, count):
    """Four ranks run only those with DeepEP, and only under `make test-full`."""
    cases = re.findall(r"^def case_(\w+)", program_of(release).read_text(), re.MULTILINE)
    cases = [case for case in cases if release != "sglang-0.5" or "elastic" not in case]
    is_full = "WARPSMITH_TEST_FULL" in os.environ
    return [case for case in cases if count == 2 or (is_full and case.startswith("deep_ep"))]


@cache
def outputs_of(release, count):
    """What each of the ranks printed. Importing an engine is slow, so one run has all cases."""
    folders = [TOOLCHAIN / "engines" / name for name in (release, "common")]
    paths = os.pathsep.join([os.environ.get("PYTHONPATH", ""), *map(str, folders)])
    env = (
        os.environ
        | OFFLINE
        | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "ENGINE_RANKS": str(count)}
    )
    with TemporaryDirectory() as scratch:
        logs, ranks = [Path(scratch, f"{rank}.log") for rank in range(count)], []
        for rank, path in enumerate(logs):
            command = [
                TOOLCHAIN / "torch/bin/python",
                program_of(release),
                str(rank),
                f"{scratch}/meeting",
                *[f"case_{case}" for case in cases_of(release, count)],
            ]
            with path.open("w") as log:
                ranks.append(subprocess.Popen(command, env=env, stdout=log, stderr=log))
        try:
            for rank in ranks:
                rank.wait(timeout=900)
        finally:
            for rank in ranks:
                rank.kill()
        return [path.read_text() for path in logs]


@pytest.mark.parametrize(
    ("release", "count", "case"),
    [(it, count, case) for it in RELEASES for count in (2, 4) for case in cases_of(it, count)],
)
def test_inside_the_engine(release, count, case):
    if not (TOOLCHAIN / "engines" / release).is_dir():
        pytest.skip("`scripts/setup.sh tests` installs the engines")
    for output in outputs_of(release, count):
        assert f"passed case_{case}\n" in output, output[-3000:]


def test_the_wheel_has_an_entry_point_for_each_engine():
    points = importlib.metadata.distribution("warpsmith").entry_points
    for group, start in [
        ("vllm.general_plugins", _engines.vllm),
        ("sglang.srt.plugins", _engines.sglang),
    ]:
        assert [point.load() for point in points.select(group=group)] == [start]


def test_loading_an_entry_point_imports_no_torch(python):
    assert python("import sys, warpsmith._engines; print('torch' in sys.modules)") == "False"


@pytest.mark.parametrize(
    ("found", "is_known"),
    [("0.26.0", True), ("0.26.2.dev3+cu130", True), ("0.2.6", False), ("0.260.0", False)],
)
def test_a_release_is_matched_by_whole_numbers(found, is_known):
    assert _engines.is_release(found, "0.26") == is_known


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("switch", ["0", "1"])
def test_an_unknown_release_is_left_alone_with_a_message(engine, switch, monkeypatch, caplog):
    monkeypatch.setattr(_engines, "version", lambda name: "9.1.0")
    monkeypatch.setenv("WARPSMITH_PLUGIN", switch)
    getattr(_engines, engine)()
    assert f"warpsmith._engines.{engine}_start" not in sys.modules
    assert ["this is 9.1.0" in line for line in caplog.messages] == [True] * int(switch)


def test_a_mistyped_switch_stops_the_engine(monkeypatch):
    monkeypatch.setenv("WARPSMITH_PLUGIN", "yes")
    with pytest.raises(SystemExit, match="WARPSMITH_PLUGIN must be 0 or 1, not 'yes'"):
        _engines.is_on()
