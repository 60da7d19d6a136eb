"""Ctrl-C and forks. Each wait here would last for minutes, past the `python` fixture's limit."""

import os
from pathlib import Path

import pytest

SLOW = Path(__file__).parents[2] / "tests/data/slow.cu"
START = f"""
import os, signal, sys, threading, time
import torch, warpsmith
signal.signal(signal.SIGINT, signal.default_int_handler)
warpsmith.emulate("sm_90a")
slow = warpsmith.Kernel({str(SLOW)!r})

def interrupted(call):
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        call()
    except KeyboardInterrupt:
        return True

def children():
    tasks = os.listdir("/proc/self/task")
    paths = [f"/proc/self/task/{{task}}/children" for task in tasks]
    return [it for path in paths if os.path.exists(path) for it in open(path).read().split()]
"""

pytestmark = [pytest.mark.usefixtures("cpu"), pytest.mark.slow]


@pytest.fixture
def cold(tmp_path):
    return os.environ | {"WARPSMITH_CACHE_DIR": str(tmp_path)}


def test_ctrl_c_ends_a_wait_at_set_up_and_the_others_learn_of_it(python):
    program = """
group, other = warpsmith.Group.of_threads(["cpu"] * 2)
assert interrupted(lambda: group.zeros(8, dtype=torch.uint8))
try:
    other.zeros(8, dtype=torch.uint8)
except warpsmith.RankError as error:
    print(error)
"""
    assert python(START + program) == "rank 0 has left the group"


def test_ctrl_c_ends_an_emulated_call_and_fails_its_group(python):
    program = """
group, other = warpsmith.Group.of_threads(["cpu"] * 2, deadline=1000)
make = lambda it: warpsmith.Collectives(it, torch.bfloat16, scratch_bytes=2 << 20)
threading.Thread(target=make, args=[other]).start()
collectives = make(group)
assert interrupted(collectives.barrier)
assert warpsmith.pack(torch.ones(8, 8).bfloat16()).all()
try:
    collectives.barrier()
except warpsmith.RankError as error:
    print(error)
"""
    assert python(START + program) == "rank 0 was interrupted in a call"


def test_ctrl_c_ends_a_compile_and_leaves_no_compiler(python, cold):
    program = """
assert interrupted(lambda: slow[1](torch.zeros(128), STEPS=1000))
while children():
    time.sleep(0.01)
slow[1](torch.zeros(128), STEPS=0)
print(warpsmith.stats().compiled)
"""
    assert python(START + program, cold) == "1"


def test_ctrl_c_ends_a_preload_early(python, cold):
    program = f"""
config = {str(SLOW.parents[2] / "examples/deepseek-v3.json")!r}
assert interrupted(lambda: warpsmith.preload(config, ep=8, device="cpu"))
print(warpsmith.stats().compiled)
"""
    assert int(python(START + program, cold)) < 60


def test_a_child_forked_during_a_compile_gets_that_kernel(python, cold):
    program = """
a = torch.ones(8, 64).bfloat16()
threading.Thread(target=warpsmith.gemm, args=(a, a)).start()
while not warpsmith.stats().misses:
    time.sleep(0.001)
if os.fork() == 0:
    os._exit(int(warpsmith.gemm(a, a)[0, 0]))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert python(START + program, cold) == "64"


def test_a_child_forked_while_a_first_call_sets_up_can_call_too(python):
    program = """
importing = threading.Event()

class Slow:
    def find_spec(self, name, *_):
        if name == "warpsmith._autograd":
            spec = importlib.machinery.PathFinder.find_spec(name, warpsmith.__path__)
            run = spec.loader.exec_module
            spec.loader.exec_module = lambda it: (importing.set(), time.sleep(1), run(it))
            return spec

sys.meta_path.insert(0, Slow())
a = torch.ones(8, 64).bfloat16()
threading.Thread(target=warpsmith.gemm, args=(a, a)).start()
importing.wait()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(int(warpsmith.gemm(a, a)[0, 0]))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert python("import importlib.machinery" + START + program) == "64"


def test_a_forked_child_does_not_hide_its_parents_death(python, tmp_path):
    program = f"""
lifeline, holder = os.pipe()
rank = int(os.fork() == 0)
store = torch.distributed.FileStore({str(tmp_path / "store")!r}, 2)
torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
group = warpsmith.Group(device="cpu")
if rank == 1:
    os.close(holder)
    if os.fork() == 0:
        # Like a data loader's worker, it stays until rank 0 has ended.
        os.read(lifeline, 1)
    os.kill(os.getpid(), signal.SIGKILL)
try:
    group.zeros(8, dtype=torch.uint8)
except warpsmith.RankError as error:
    print(error)
"""
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    assert python(START + program, env) == "rank 1 has left the group"
