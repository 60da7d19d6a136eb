"""The `warpsmith` command."""

import os
import signal
import sys

from . import _native

# The package's own folder takes the place of the current one, which could hide it.
_AGAIN = "import sys; sys.path[0] = sys.argv.pop(1); from warpsmith.__main__ import main; main()"


def main() -> None:
    # Python's handler would not run until the command had ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    packages = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    sys.exit(_native.command([sys.executable, "-c", _AGAIN, packages], sys.argv[1:]))


if __name__ == "__main__":
    main()
