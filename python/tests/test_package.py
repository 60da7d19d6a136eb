"""What holds without a GPU."""

import importlib.metadata
import importlib.resources
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import warpsmith
from warpsmith import moe


def test_import_loads_neither_torch_nor_a_vendor_library(python):
    program = """
import sys, warpsmith
maps = open("/proc/self/maps").read()
print("torch" in sys.modules, "libcuda" in maps, "libnvrtc" in maps, warpsmith.stats().compiled)
"""
    assert python(program) == "False False False 0"


@pytest.mark.slow
def test_the_wheel_has_the_command_and_extras_for_nvrtc():
    wheel = importlib.metadata.distribution("warpsmith")
    assert [it.name for it in wheel.entry_points.select(group="console_scripts")] == ["warpsmith"]
    assert wheel.metadata.get_all("Provides-Extra") == ["cuda12", "cuda13", "emulator"]
    assert any(it.startswith(f"warpsmith-emulator=={wheel.version} ") for it in wheel.requires)
    command = [sys.executable, "-m", "warpsmith"]
    assert "prewarm" in subprocess.check_output([*command, "completions", "zsh"], text=True)
    assert subprocess.run([*command, "compile", "nothing"], capture_output=True).returncode == 2


def test_the_package_is_typed():
    files = importlib.resources.files("warpsmith")
    assert files.joinpath("py.typed").is_file()
    assert files.joinpath("_native.pyi").is_file()


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: warpsmith.gemm([1.0], [1.0]), "a"),
        (lambda: warpsmith.gemm([1.0], [1.0], out=[1.0]), "a"),
        (lambda: warpsmith.gemm((1, 2, 3), [1.0], out=[1.0]), "a"),
        (lambda: warpsmith.quantize(None), "x"),
        (lambda: warpsmith.pack("text"), "source"),
        (lambda: moe.sort(3, 8), "ids"),
        (lambda: moe.Layer(moe.Mlp(1, 2, 3)), "experts.gate"),
    ],
)
def test_what_is_not_a_tensor_is_refused_by_name(call, name):
    with pytest.raises(TypeError, match=f"^{name}: must be a"):
        call()


def test_a_router_refuses_counts_out_of_range():
    with pytest.raises(ValueError, match="^top_k: must be a whole number from 1 to 32, not -1"):
        moe.Router("softmax", -1)


def test_nvrtc_is_found_beside_a_package_installed_with_target(python, tmp_path):
    shutil.copytree(Path(warpsmith.__file__).parent, tmp_path / "warpsmith")
    (tmp_path / "nvidia/cu13/lib").mkdir(parents=True)
    (tmp_path / "nvidia/cu13/lib/libnvrtc.so.13").write_text("found, though it cannot be loaded")
    program = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
from warpsmith import _native
_native.command([sys.executable], ["doctor"])
"""
    assert str(tmp_path / "nvidia/cu13/lib") in python(program, {})
