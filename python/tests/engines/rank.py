"""What both engines' programs need to run their cases as one of several ranks, with no GPU."""

import logging
import os
import sys
import traceback
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

sys.path.append(str(Path(__file__).parents[1]))
RANK, RANKS, MEETING = int(sys.argv[1]), int(os.environ.get("ENGINE_RANKS", "2")), sys.argv[2]


class Absent:
    """Stands in for packages that an engine imports and its MoE layer does not use."""

    def __init__(self, *names):
        self.names = names
        sys.meta_path.insert(0, self)

    def find_spec(self, name, path, target=None):
        if any(f"{name}.".startswith(f"{it}.") for it in self.names):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(
            name=spec.name, __name__=spec.name, __spec__=spec, __path__=[], __version__="99"
        )

    def exec_module(self, module):
        pass


class Log(logging.Handler):
    """The plug-in's warnings."""

    def __init__(self, engine):
        super().__init__(logging.WARNING)
        self.lines = []
        logging.getLogger(f"{engine}.warpsmith").addHandler(self)

    def emit(self, record):
        self.lines.append(record.getMessage())

    def take(self):
        lines, self.lines = self.lines, []
        return lines


def run_cases(names):
    """Runs the functions whose names start with "case_", or those of them that were asked for."""
    for name, case in list(names.items()):
        if name.startswith("case_") and (name in sys.argv[3:] or not sys.argv[3:]):
            try:
                case()
            except Exception:
                # The other rank may be waiting in a collective, so there is no going on.
                traceback.print_exc()
                sys.exit(f"{name} failed")
            print("passed", name, flush=True)
