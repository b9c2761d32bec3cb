"""Run a module or a script, with its arguments, in a process that has the simulated GPU."""

import atexit
import runpy
import sys
import time

from tests import simulated_gpu

if __name__ == "__main__":
    del sys.argv[0]
    if not sys.argv:
        raise SystemExit(simulated_gpu.__doc__)
    simulated_gpu.install()
    # Autograd's device thread needs the GIL to free the last pass's tensors, and aborts if Python has shut down first.
    atexit.register(time.sleep, 0.5)
    if sys.argv[0].endswith(".py"):
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
