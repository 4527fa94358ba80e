"""Checks the arguments of the public calls, traces their functions and turns each call into a `Loop`."""
