"""`python -m gpuforest.accel`: run a script or a module with the patches installed."""

import argparse
import runpy
import sys
from pathlib import Path

from gpuforest.accel import install


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m gpuforest.accel",
        usage="%(prog)s [-v] [-m] script [arguments ...]",
        description="Run a Python program whose scikit-learn forests use gpuforest.",
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="report what ran where")
    parser.add_argument("-m", dest="is_module", action="store_true", help="script is a module name")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script and its arguments")
    options = parser.parse_args()
    if not options.command:
        parser.error("the script is required")
    target = options.command[0]
    if not options.is_module and not Path(target).exists():
        parser.error(f"cannot open {target!r}: no such file")
    install(options.verbose)
    sys.argv = options.command
    if options.is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
        return
    if not sys.flags.safe_path:  # as under `python script.py`, not the working directory
        sys.path[0] = str(Path(target).resolve().parent)
    runpy.run_path(target, run_name="__main__")


if __name__ == "__main__":
    main()
