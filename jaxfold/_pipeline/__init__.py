"""The one way down: a loop and a schedule become a plan, each kernel's tile IR, and at last a target's code."""
