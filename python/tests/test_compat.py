import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import warpsmith

HERE = Path(__file__).parent
pytestmark = pytest.mark.slow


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


def test_no_helper_kernel_is_named_like_the_two_that_deep_eps_profiler_looks_for():
    templates = (Path(warpsmith.__file__).parent / "compat").rglob("*.cu")
    names = [re.search('kernel = "(.*)"', it.read_text())[1] for it in templates]
    assert names
    assert not [name for name in names if "dispatch" in name or "combine" in name]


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


STAND_INS = """
import sys, torch, warpsmith, warpsmith.compat
warpsmith.compat.install()
import deep_ep, deep_gemm
"""


def test_without_the_real_packages_a_name_fails_at_its_call(torch, python):
    program = """
from deep_gemm import fp8_paged_mqa_logits
try:
    fp8_paged_mqa_logits(8)
except NotImplementedError as error:
    print("fp8_paged_mqa_logits" in str(error) and "not installed" in str(error))
print(hasattr(deep_gemm, "no_release_has_this"), hasattr(deep_ep.ElasticBuffer, "pp_send"))
"""
    assert python(STAND_INS + program).split() == ["True", "False", "False"]


REAL_DEEP_GEMM = """
from .extra import fp8_mqa_logits
settings = []
set_pdl = set_num_sms = settings.append
def fp8_fp4_gemm_nt(a, b, d, **named):
    return f"real product with {named}"
"""


@pytest.mark.parametrize("place", ["deep_gemm", "vllm/third_party/deep_gemm"])
def test_what_is_not_offered_goes_to_the_real_deep_gemm(torch, python, tmp_path, place):
    (tmp_path / place).mkdir(parents=True)
    (tmp_path / place / "__init__.py").write_text(REAL_DEEP_GEMM)
    (tmp_path / place / "extra.py").write_text("def fp8_mqa_logits(): return 'real logits'")
    program = f"""
sys.path.append({str(tmp_path)!r})
{"import vllm" if "vllm" in place else ""}
deep_gemm.set_pdl(True)
from deep_gemm.extra import fp8_mqa_logits
assert fp8_mqa_logits() == deep_gemm.fp8_mqa_logits() == "real logits"
deep_gemm.set_num_sms(7)
pair = torch.zeros(8, 128, dtype=torch.float8_e4m3fn), torch.zeros(8, 4)
print(deep_gemm.fp8_gemm_nt(pair, pair, None, recipe=(1, 1, 32)))
print(deep_gemm.fp8_mqa_logits.__module__.removesuffix(".extra") in sys.modules)
print(sys.modules[fp8_mqa_logits.__module__.removesuffix(".extra")].settings)
"""
    expected = ["real product with {'recipe': (1, 1, 32)}", "True", "[True, 7]"]
    assert python(STAND_INS + program).splitlines() == expected


REAL_DEEP_EP = """
from deep_ep.kinds import Extra
class Buffer:
    def __init__(self, group, *sizes, **named):
        self.made_with = sizes, named
    def get_local_buffer_tensor(self, x):
        return x, self.made_with
    def low_latency_dispatch(self, *arguments, use_nvfp4):
        return "real NVFP4 rows"
"""


def test_what_is_not_offered_goes_to_a_real_buffer(torch, python, tmp_path):
    (tmp_path / "deep_ep").mkdir()
    (tmp_path / "deep_ep/__init__.py").write_text(REAL_DEEP_EP)
    (tmp_path / "deep_ep/kinds.py").write_text("class Extra: is_real = True")
    program = f"""
import os
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
sys.path.append({str(tmp_path)!r})
warpsmith.emulate(None if torch.cuda.is_available() else "sm_90a")
store = torch.distributed.HashStore()
torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
buffer = deep_ep.Buffer(torch.distributed.group.WORLD, 5, 6, use_fabric=True)
print(deep_ep.Extra.is_real, hasattr(buffer, "get_local_buffer_tensor"), "_real" in vars(buffer))
print(buffer.get_local_buffer_tensor(1))
print(buffer.low_latency_dispatch(None, None, 4, 4, use_nvfp4=True))
"""
    expected = ["True True False", "(1, ((5, 6), {'use_fabric': True}))", "real NVFP4 rows"]
    assert python(STAND_INS + program).splitlines()[-3:] == expected
