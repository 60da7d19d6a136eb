import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def run(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    paths = os.pathsep.join([str(HERE / "helpers"), os.environ.get("PYTHONPATH", "")])
    env = os.environ | {"MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": paths}
    command = [sys.executable, "-m", "warpsmith.compat", *map(str, arguments)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_program_for_deep_ep_gets_every_row_right(torch):
    assert run(HERE / "deep_ep_user.py").count("done") == 2


@pytest.mark.parametrize("line", ["low_latency.py", "engram_fetch.py", "engram_fetch.py --use-fp8"])
def test_deep_eps_own_scripts_pass(gpu, line):
    if "WARPSMITH_TEST_SCRIPTS" not in os.environ:
        pytest.skip("WARPSMITH_TEST_SCRIPTS must name a folder with the scripts")
    name, *flags = line.split()
    assert "GB/s" in run(Path(os.environ["WARPSMITH_TEST_SCRIPTS"], name), *flags)


def test_what_is_not_offered_is_refused_by_name(torch, python):
    program = """
import warpsmith.compat
warpsmith.compat.install()
import deep_ep
for name in ("Config", "Buffer.get_dispatch_config", "ElasticBuffer.dispatch"):
    try:
        eval(f"deep_ep.{name}")
    except NotImplementedError as error:
        print(name in str(error))
print(hasattr(deep_ep, "Config"))
"""
    assert python(program).split() == ["True", "True", "True", "False"]
