import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from warpsmith import ep

PROGRAM = Path(__file__).with_name("nodes.py")


@pytest.mark.parametrize(("nodes", "node_size"), [(2, 2), (2, 4), (3, 1)])
@pytest.mark.slow
def test_nodes_give_the_results_of_one_and_outlive_a_killed_one(torch, tmp_path, nodes, node_size):
    """On a GPU with the real NCCL, on loopback."""
    has_gpu = torch.cuda.is_available()
    if not has_gpu and node_size != 2:
        pytest.skip("needs a GPU")
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_DEVICE_MAX_CONNECTIONS": "8"}
    logs = [tmp_path / f"{rank}.log" for rank in range(nodes * node_size)]

    def start(rank):
        call = [sys.executable, PROGRAM, tmp_path / "store", *map(str, (rank, nodes, node_size))]
        with logs[rank].open("w") as log:
            return subprocess.Popen(call, env=env, stdout=log, stderr=log)

    processes = [start(rank) for rank in range(len(logs))]
    try:
        for rank, process in enumerate(processes):
            if process.wait(timeout=200) == 1 and rank == 0:
                break
    except subprocess.TimeoutExpired:
        pass
    finally:
        for process in processes:
            process.kill()
    said = [log.read_text() for log in logs]
    for rank, process in enumerate(processes):
        is_killed = rank // node_size == nodes - 1
        found = (
            process.wait(),
            said[rank].count("the same\n"),
            said[rank].count(f"node {nodes - 1} is gone"),
        )
        assert found == ((-signal.SIGKILL, 1, 0) if is_killed else (0, 1, 1 + has_gpu)), "\n".join(
            said
        )


def test_the_memory_for_several_nodes_is_known_beforehand():
    sizes = {"experts": 256, "top_k": 8, "hidden": 7168, "max_tokens": 128}
    whole = ep.Exchange.bytes_for(64, nodes=8, **sizes)
    assert ep.Exchange.bytes_for(64, nodes=8, node_capacity=64, **sizes) < whole < 2e9
    with pytest.raises(ValueError, match=r"^ranks: must be 1 to 16 on a node, not 64"):
        ep.Exchange.bytes_for(64, **sizes)
