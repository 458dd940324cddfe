"""Starts the `tilepipe` program that the wheel carries.

This module lies outside the package, so that the command does not pay for importing torch.
"""

import importlib.util
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    package = importlib.util.find_spec("tilepipe")
    if package is None or package.origin is None:
        sys.exit("tilepipe: the Python package is not installed")
    program = Path(package.origin).with_name("bin") / "tilepipe"
    # Python ignores these signals, and exec would pass that on.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, ["tilepipe", *sys.argv[1:]])
