"""`fuse`: finds the folds, scatters and scans in plain JAX code."""
