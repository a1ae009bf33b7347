"""The benchmark's findings as Markdown, and its chart."""

import math
import statistics

import kernelexec

median = statistics.median


def p99(times):
    """By nearest rank, so with under 100 rounds it is the slowest."""
    return sorted(times)[math.ceil(0.99 * len(times)) - 1]


def ms(seconds):
    return f"{seconds * 1000:,.0f}" if seconds >= 0.1 else f"{seconds * 1000:.3g}"


class Report:
    def __init__(self):
        self.comparisons = []
        self.chart = {}

    def table(self, title, header, rows):
        print(f"\n### {title}\n")
        for row in (header, ["---"] * len(header), *rows):
            print(f"| {' | '.join(map(str, row))} |", flush=True)

    def compare(self, what, ours, peer, theirs):
        """Both are times. A ratio above 1 is in kernelexec's favour."""
        self.comparisons.append([what, ms(ours), peer, ms(theirs), f"{theirs / ours:.2f}"])

    def draw(self, path):
        code = f"""
import matplotlib.pyplot as plt, pandas as pd
table = pd.DataFrame({self.chart!r}).T * 1000
colours = ["#0b6e4f", "#7cc4a8", "#555555", "#5b7fa6", "#8a8a8a", "#b5b5b5", "#d9c9a3"]
axes = table.plot.bar(logy=True, figsize=(11, 4.2), width=0.85, rot=0, color=colours)
for bars in axes.containers:
    axes.bar_label(bars, [f"{{v:.0f}}" if v else "" for v in bars.datavalues], fontsize=7, rotation=90, padding=2)
axes.set(ylabel="milliseconds (log scale)", title="One fresh call: lower is better", ylim=(1, table.max().max() * 3))
axes.legend(ncols=7, fontsize=8, loc="upper center", bbox_to_anchor=(0.5, -0.08), frameon=False)
axes.spines[["top", "right"]].set_visible(False)
plt.savefig("chart.png", dpi=110, bbox_inches="tight")
"""
        path.write_bytes(kernelexec.run(code).raise_for_status().images[0].data)
