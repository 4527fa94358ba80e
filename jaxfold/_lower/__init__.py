"""Lowers a loop to the tile IR, as a `Config` says. Knows no target."""
