"""Draws docs/layers.png from the timings in docs/layers.csv."""

import csv
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"


def main() -> None:
    figure, axes = pyplot.subplots(figsize=(8, 4.2), layout="constrained")
    timings = csv.DictReader((DOCS / "layers.csv").read_text().splitlines())
    for (layer, group), marker in zip(groupby(timings, itemgetter("layer")), "osD^", strict=True):
        rows = list(group)
        ratios = [float(row["peer_us"]) / float(row["warpsmith_us"]) for row in rows]
        axes.plot([int(row["tokens"]) for row in rows], ratios, marker=marker, ms=4, label=layer)
    axes.axhline(1, color="black", linewidth=0.8)
    ticks = [4**power for power in range(7)]
    axes.set_xscale("log")
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.set(xlabel="Tokens", ylabel="Speed over the fastest peer", title="MoE layers on an H100")
    axes.grid(alpha=0.3)
    axes.legend(loc="upper center")
    figure.savefig(DOCS / "layers.png", dpi=100)


if __name__ == "__main__":
    main()
