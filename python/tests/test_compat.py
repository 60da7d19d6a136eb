import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def script(name):
    if "WARPSMITH_TEST_SCRIPTS" not in os.environ:
        pytest.skip("WARPSMITH_TEST_SCRIPTS must name a folder with the scripts")
    return Path(os.environ["WARPSMITH_TEST_SCRIPTS"], name)


def run(*arguments, **variables):
    paths = os.pathsep.join([str(HERE / "helpers"), os.environ.get("PYTHONPATH", "")])
    usual = {"MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": paths}
    env = os.environ | {name: str(value) for name, value in (usual | variables).items()}
    command = [sys.executable, "-m", "warpsmith.compat", *map(str, arguments)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("peer", ["deep_ep", "deep_gemm"])
def test_a_program_for_a_peer_gets_every_row_right(torch, peer):
    assert run(HERE / f"{peer}_user.py").count("done") == 2


@pytest.mark.parametrize("line", ["low_latency.py", "engram_fetch.py", "engram_fetch.py --use-fp8"])
def test_deep_eps_own_scripts_pass(gpu, line):
    name, *flags = line.split()
    assert "GB/s" in run(script(name), *flags)


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_deep_gemms_own_script_passes(gpu, ranks):
    port = free_port()

    def rank(index):
        place = {"RANK": index, "WORLD_SIZE": ranks, "MASTER_PORT": port, "NCCL_HOSTID": index}
        network = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
        return run(path, "--local-rank", 0, **place, **network)

    path = script("mega_moe_smoke.py")
    with ThreadPoolExecutor(ranks) as pool:
        assert "[PASSED]" in "".join(pool.map(rank, range(ranks)))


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
