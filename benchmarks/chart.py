"""Draw what `python -m benchmarks --json FILE` wrote: `python -m benchmarks.chart FILE SVG`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.harness import LIMIT, OURS, WITH_CRC

TITLES = ["Load GPT-2 small, warm cache", "Save GPT-2 small, durable=False"]
COLOURS = {OURS: "#1f6feb", LIMIT: "#d0d7de"}

medians = json.loads(Path(sys.argv[1]).read_text())
plt.rcParams |= {"svg.fonttype": "none", "font.size": 9}
figure, panels = plt.subplots(1, len(TITLES), figsize=(10, 3), layout="constrained")
for panel, title in zip(panels, TITLES, strict=True):
    names = sorted(medians[title].keys() - {WITH_CRC}, key=medians[title].get, reverse=True)
    bars = panel.barh(
        ["raw I/O, no checksum" if name == LIMIT else name for name in names],
        [medians[title][name] * 1e3 for name in names],
        color=[COLOURS.get(name, "#8c959f") for name in names],
    )
    panel.bar_label(bars, fmt="%.0f ms", padding=3)
    panel.set(title=title, xticks=[])
    panel.margins(x=0.15)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
figure.savefig(sys.argv[2], metadata={"Date": None, "Creator": None})
