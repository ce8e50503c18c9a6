"""Two pictures: the main tables, and the race against the rivals for the README."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from . import rivals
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
# The rivals' tables, and their headings in the picture.
STEP_PANELS = {
    f"{rivals.TITLE}: GPU time": "GPU time of a step",
    f"{rivals.TITLE}: wall time": "Wall time",
    f"{rivals.TITLE}: peak memory": "Peak memory",
}
_CONTENDERS = {
    "autocast": ("Stock: fp32 weights under autocast", "#6b6b6b"),
    "pure bf16": ("Stock: all in bf16, which loses small updates", "#c4c4c4"),
    "flashoptim": ("flashoptim: bf16 gradients, 8-bit state", "#4a9d5b"),
    "torchao": ("torchao: all in bf16, with FP8 products", "#e08a1e"),
    "ours": ("fused_wgrad: fp32 gradients and state", "#0b5fd0"),
    "ours, fuse_loss": ("fused_wgrad with fuse_loss=True", "#7fb0f0"),
    "ours, state_bits=8": ("fused_wgrad with state_bits=8", "#1fb5c9"),
    "ours, fp8": ("fused_wgrad with fp8=True", "#6a3dc4"),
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


def _draw_bars(axes: Axes, table: Table, labels: list[str]) -> None:
    names = [name for name in _CONTENDERS if any(name in row for row in table.rows.values())]
    for place, name in enumerate(names):
        height, (legend, color) = 0.8 / len(names), _CONTENDERS[name]
        values = {
            index + (place + 0.5) * height - 0.4: table.rows[label][name]
            for index, label in enumerate(labels)
            if name in table.rows.get(label, {})
        }
        bars = axes.barh(list(values), list(values.values()), height, color=color, label=legend)
        axes.bar_label(bars, fmt="%.0f" if table.unit == "ms" else "%.1f", padding=3, fontsize=8)
    axes.set_title(f"{STEP_PANELS[table.title]}, {table.unit}", loc="left", fontweight="bold")
    axes.margins(x=0.12, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)


def plot_rivals(tables: list[Table], caption: str, path: Path) -> None:
    chosen = [table for table in tables if table.title in STEP_PANELS and any(table.rows.values())]
    if not chosen:
        return
    labels = list(chosen[0].rows)
    figure = Figure(figsize=(11, 1.4 + 1.4 * len(labels)), layout="constrained")
    panels = figure.subplots(1, len(chosen), sharey=True, squeeze=False)[0]
    for axes, table in zip(panels, chosen, strict=True):
        _draw_bars(axes, table, labels)
    panels[0].set_yticks(range(len(labels)), ["\n".join(row.rsplit(", ", 1)) for row in labels])
    panels[0].invert_yaxis()
    handles, names = panels[0].get_legend_handles_labels()
    figure.legend(handles, names, loc="outside upper center", ncols=3, frameon=False, fontsize=9)
    reading = "Rows give tokens x micro-batches. All have compiled blocks. Shorter is better."
    figure.supxlabel(f"{reading} {caption}", fontsize=9)
    figure.savefig(path, dpi=90)
