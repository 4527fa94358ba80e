"""Rewrites a loop into loops that a target runs well, and groups those into custom calls."""
