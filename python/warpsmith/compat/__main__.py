"""`python -m warpsmith.compat SCRIPT ARGS...`"""

import os
import sys

from . import install

if sys.argv[1:2] in ([], ["-h"], ["--help"]):
    print("usage: python -m warpsmith.compat SCRIPT ARGS...", file=sys.stderr)
    print("Runs a script in which deep_ep and deep_gemm are Warpsmith.", file=sys.stderr)
    sys.exit(0 if sys.argv[1:] else 2)
install()
# A new interpreter, so that the script is the main module that spawned children look for.
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
