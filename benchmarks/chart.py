"""Draws the rows' ratios."""

import matplotlib.pyplot as plt

_STYLES = {"jax": ("plain JAX", "#2a6fb0"), "torch": ("PyTorch", "#d9730d")}


def draw(figures, path):
    figure, axes = plt.subplots(figsize=(7.5, 0.3 * len(figures) + 1), layout="constrained")
    for rival, (label, colour) in _STYLES.items():
        found = [(row["ratios"][rival], n) for n, row in enumerate(figures.values()) if rival in row["ratios"]]
        if found:
            axes.scatter(*zip(*found), color=colour, label=f"against {label}", zorder=3)
    axes.set_yticks(range(len(figures)), figures)
    axes.set(xscale="log", xlabel="the rival's time over jaxfold's", ylim=(len(figures) - 0.5, -0.5))
    axes.set_xticks([0.5, 1, 2, 5, 10, 20], ["0.5x", "1x", "2x", "5x", "10x", "20x"])
    axes.minorticks_off()
    axes.axvline(1, color="0.3", linewidth=1)
    axes.grid(color="0.92")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
