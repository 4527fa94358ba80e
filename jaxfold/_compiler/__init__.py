"""Turns loops into the tile IR. Knows no target: a back end supplies a `Target` and renders the result."""
