"""A user's CI, as examples/ci has it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).parents[2] / "examples/ci"


def run(folder, *arguments, **variables):
    command, env = [sys.executable, "-m", *arguments], os.environ | variables
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(EXAMPLE, tmp_path / "project")


def test_a_test_runs_on_each_target_and_its_variants_are_checked(torch, cpu, project):
    done = run(project, "pytest", WARPSMITH_RECORD="used.toml")
    summary = "5 passed" if torch.cuda.is_available() else "4 passed, 1 skipped"
    assert summary in done.stdout, done.stdout
    report = json.loads(run(project, "warpsmith", "spills", "used.toml", "--json").stdout)
    targets = [it["target"] for it in report["variants"]]
    assert (targets, report["spilling"]) == (["sm_90a", "sm_100a", "gfx942", "gfx950"], 0)


def test_a_missing_emulator_or_an_unknown_target_is_no_pass(torch, project):
    arguments = "pytest", "--warpsmith-targets", "gfx942, gfx1"
    done = run(project, *arguments, WARPSMITH_EMULATOR=str(project / "missing.so"))
    assert done.returncode == 1 and "2 errors" in done.stdout, done.stdout
    assert "the emulator was not found" in done.stdout and "gfx1" in done.stdout
