"""The accuracy trade-off plot of a sweep: `frontier.svg`."""

import io
from typing import Any

from sas.sweeps.table import BASE_METRIC, NEW_METRIC, ResultRow, ResultTable, get_metric_title

# The x and y metrics of each protocol. The plot uses the first pair that the table has.
AXIS_METRICS = ((BASE_METRIC, NEW_METRIC), ("splits.source", "target_mean"), ("accuracy", "counter_accuracy"))
PLOT_STYLE: dict[Any, Any] = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "sas"}


def plot_accuracy_tradeoff(table: ResultTable) -> str | None:
    """Return an SVG with one line per method, from baseline to shielded, or None if the table lacks the metrics."""
    row_pairs = _select_row_pairs(table)
    if not row_pairs:
        return None
    from matplotlib import colormaps, rc_context
    from matplotlib.figure import Figure

    # tab20 alternates dark and light shades of each hue. Use the dark ones first.
    colors = [colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]
    with rc_context(PLOT_STYLE):
        figure = Figure(figsize=(8, 5), layout="constrained")
        axes = figure.subplots()
        axes.set_prop_cycle(color=colors)
        lines = []
        for x_row, y_row in row_pairs:
            (line,) = axes.plot(x_row.means, y_row.means, marker="o", markevery=[1], markersize=5, zorder=3)
            axes.scatter(x_row.means.baseline, y_row.means.baseline, 70, "white", edgecolors=line.get_color(), zorder=2)
            lines.append(line)
        labels = [f"{row.method} {row.variant}".strip() for row, _ in row_pairs]
        figure.legend(lines, labels, loc="outside right upper", frameon=False)
        x_row, y_row = row_pairs[0]
        axes.set_title(f"{table.title} ({x_row.dataset})")
        axes.set_xlabel(f"{get_metric_title(x_row.metric)} (%) · hollow: baseline · filled: shielded")
        axes.set_ylabel(f"{get_metric_title(y_row.metric)} (%)")
        axes.grid(alpha=0.3)
        buffer = io.StringIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


def _select_row_pairs(table: ResultTable) -> list[tuple[ResultRow, ResultRow]]:
    """Return each method's x and y rows on its last dataset, which is the average if there are several datasets."""
    last_datasets = {(row.variant, row.method): row.dataset for row in table.rows}
    rows_by_method: dict[tuple[str, str], dict[str, ResultRow]] = {}
    for row in table.rows:
        if row.values_by_seed and row.dataset == last_datasets[row.variant, row.method]:
            rows_by_method.setdefault((row.variant, row.method), {})[row.metric] = row
    for x_metric, y_metric in AXIS_METRICS:
        row_pairs = [
            (rows[x_metric], rows[y_metric]) for rows in rows_by_method.values() if {x_metric, y_metric} <= rows.keys()
        ]
        if row_pairs:
            return row_pairs
    return []
