"""Speed and memory against plain JAX, PyTorch and KeOps. Run `python -m benchmarks --help`."""
