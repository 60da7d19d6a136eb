import os
import subprocess

import pytest


def test_the_conformance_cases_pass_on_a_gpu():
    command = os.environ.get("WARPSMITH_TEST_COMMAND")
    if command is None:
        pytest.skip("needs the command's path in WARPSMITH_TEST_COMMAND")
    if '"sms"' not in subprocess.check_output([command, "doctor", "--json"], text=True):
        pytest.skip("needs a GPU")
    done = subprocess.run([command, "check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
