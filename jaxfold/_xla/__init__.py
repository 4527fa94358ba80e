"""Loops as plain XLA operations that take many steps at once."""
