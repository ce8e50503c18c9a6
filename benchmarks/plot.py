"""One picture of the main tables."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .table import Table

# The tables drawn, and what each one's times are divided by.
PANELS = {
    "Accumulate": "floor",
    "Accumulate and take the norm": "floor",
    "Experts, uneven routing": "floor",
    "L2 norm, GPU time": "floor",
    "Llama training step, autocast": "stock",
    "Llama training step, main_grad": "stock",
}
_RIVAL_STYLES = [("#8c8c8c", "s"), ("#e08a1e", "^"), ("#4a9d5b", "D"), ("#9467bd", "v")]


def _draw(axes: Axes, table: Table, base: str) -> None:
    styles = iter(_RIVAL_STYLES)
    names = [name for name in next(iter(table.rows.values())) if name != "floor"]
    for name in names:
        if name.startswith("ours") and name != table.ours:
            continue
        color, marker = ("#0b5fd0", "o") if name == table.ours else next(styles)
        ratios = [row[name] / row[base] for row in table.rows.values()]
        axes.plot(
            ratios, list(table.rows), marker, color=color, label=name, zorder=3 + (marker == "o")
        )
    axes.axvline(1, color="black", linewidth=0.8)
    if axes.get_xlim()[1] > 6:
        axes.set_xscale("log")
        axes.set_xticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
    axes.invert_yaxis()
    axes.grid(color="0.92")
    axes.set_title(table.title, loc="left", fontweight="bold", pad=22)
    axes.set_xlabel(f"time / {base} (lower is faster)")
    axes.legend(
        loc="lower left",
        bbox_to_anchor=(0, 0.99),
        ncols=5,
        frameon=False,
        borderpad=0,
        columnspacing=0.8,
        handletextpad=0,
    )


def plot(tables: list[Table], caption: str, path: Path) -> None:
    chosen = [table for title in PANELS for table in tables if table.title == title and table.rows]
    if not chosen:
        return
    pairs = [chosen[start : start + 2] for start in range(0, len(chosen), 2)]
    heights = [1.2 + 0.2 * max(len(table.rows) for table in pair) for pair in pairs]
    figure = Figure(figsize=(15, 0.4 + sum(heights) * 1.15), layout="constrained")
    grid = figure.add_gridspec(len(pairs), 2, height_ratios=heights)
    for index, table in enumerate(chosen):
        _draw(figure.add_subplot(grid[divmod(index, 2)]), table, PANELS[table.title])
    figure.suptitle(caption)
    figure.savefig(path, dpi=90)
