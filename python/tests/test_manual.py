"""The manual's calls, commands and variables are those of the product."""

import ast
import importlib
import inspect
import re
import shlex
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import warpsmith

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    pattern = rf"^```{language}\n(.*?)^```"
    return [
        pytest.param(block, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, block in enumerate(re.findall(pattern, page.read_text(), re.M | re.S))
    ]


def resolve(node):
    """What a dotted name means, if it starts at one of our modules."""
    if isinstance(node, ast.Attribute):
        parent = resolve(node.value)
        return parent and getattr(parent, node.attr)
    if isinstance(node, ast.Name) and node.id in ("moe", "ep", "engram", "formats", "mxfp4", "nn"):
        return importlib.import_module(f"warpsmith.{node.id}")
    return warpsmith if isinstance(node, ast.Name) and node.id == "warpsmith" else None


@pytest.mark.parametrize("block", blocks("python"))
def test_calls_fit_their_signatures(torch, block):
    for call in ast.walk(ast.parse(block)):
        if isinstance(call, ast.Call) and (function := resolve(call.func)):
            is_whole = not any(isinstance(it, ast.Starred) for it in call.args)
            signature = inspect.signature(function)
            bind = signature.bind if is_whole else signature.bind_partial
            bind(*call.args, **{it.arg: None for it in call.keywords if it.arg})


@cache
def help_of(*words):
    command = [sys.executable, "-m", "warpsmith", *words, "--help"]
    return subprocess.check_output(command, text=True)


@pytest.mark.parametrize("block", [it for it in blocks("sh") if "warpsmith " in it.values[0]])
def test_commands_have_their_options(block):
    for line in re.findall(r"(?<![\w-])warpsmith ([a-z].*)", block.replace("\\\n", "")):
        words = shlex.split(line, comments=True)
        text = help_of(*words[: 2 if words[0] in ("bench", "cache") else 1])
        options = {word.partition("=")[0] for word in words if word.startswith("--")}
        assert options <= set(re.findall(r"--[\w-]+", text)), line


@pytest.mark.slow
def test_the_readmes_program_runs(torch):
    (block,) = [it.values[0] for it in blocks("python") if it.id.startswith("README")]
    if not torch.cuda.is_available():
        block = block.replace('"cuda"', '"cpu"').replace("7168", "256")
    names = {}
    exec(block, names)
    expected = names["x"][10:50].float() @ names["experts"][1].float().T
    torch.testing.assert_close(names["y"][10:50].float(), expected, rtol=2**-7, atol=2**-7)


def test_one_page_has_every_variable():
    sources = [ROOT / "build.rs", *ROOT.glob("src/**/*.rs"), *ROOT.glob("python/**/*.py")]
    used = {it for path in sources for it in re.findall(r'"(WARPSMITH_\w+)"', path.read_text())}
    listed = set(re.findall(r"`(WARPSMITH_\w+)`", (ROOT / "docs/variables.md").read_text()))
    # That one is a symbol of the emulator's library.
    assert used - {"WARPSMITH_EMULATOR_VERSION"} == listed
