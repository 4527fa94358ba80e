"""Runs a script's jaxfold calls as simulated CUDA kernels: `PYTHONPATH=tests/helpers python -m ptxsim SCRIPT ...`."""

import runpy
import sys

import jax

import ptxsim

if len(sys.argv) < 2:
    sys.exit(__doc__)
jax.config.update("jax_platforms", "cpu")
ptxsim.replace_cpu_kernels()
del sys.argv[0]
with ptxsim.counting() as counters:
    runpy.run_path(sys.argv[0], run_name="__main__")
print(f"{counters.launches} kernel launches were simulated.")
