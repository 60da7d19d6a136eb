"""Kernels of format 2 from a few lines."""

import importlib.util
import json
import sys
from pathlib import Path

import warpsmith

EXAMPLES = Path(__file__).parents[2] / "examples"


def source(arguments, body, *, header="", kind="kernel", helpers="", **parameters):
    """`arguments` are `name: type`, parted by semicolons. A tensor is just `const T[M]`."""
    lines = ["/* warpsmith", "format = 2", f'{kind} = "tested"', header, "[parameters]"]
    lines += [f"{name} = {json.dumps(value)}" for name, value in parameters.items()]
    lines.append("[arguments]")
    for name, written in (it.strip().split(": ") for it in arguments.split(";") if it.strip()):
        element, bracket, rest = written.partition("[")
        full = f"Tensor<{element}>[{rest}" if bracket and "<" not in element else written
        lines.append(f'{name} = "{full}"')
    return "\n".join([*lines, "*/", helpers, f"WS_{kind.upper()} {{", body, "}"])


def kernel(arguments, body, **more):
    return warpsmith.Kernel.from_source(source(arguments, body, **more))


def epilogue(arguments, body, **more):
    return warpsmith.Epilogue.from_source(source(arguments, body, kind="epilogue", **more))


def example(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, EXAMPLES / path)
    module = importlib.util.module_from_spec(spec)
    # torch.compile looks a function's module up by its name.
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module
