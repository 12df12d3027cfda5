"""The HTML reports of an audit and of a study."""

import io
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from PIL import Image

from sas.audit.failures import FailureExample
from sas.audit.mitigations.registry import LEVELS
from sas.audit.results import AuditResults, ModelMetrics
from sas.audit.splits import TEST_SPLIT_TITLES
from sas.audit.studies import Study
from sas.report.html import THUMBNAIL_SIZE, encode_heatmap, encode_thumbnail, format_percent, render_template
from sas.report.summary import METRIC_TITLES, format_group_coverage
from sas.utils.files import write_atomically, write_json

VERDICT_TITLES = {"detected": "Shortcut detected.", "not_detected": "No shortcut detected.", "unknown": "No verdict."}
METRIC_KEYS = ("accuracy", "train_weighted", "group_mean", "worst_group", "swap_accuracy")
MAX_TABLE_ROW_COUNT = 40


def format_cell(value: object) -> str:
    """Format a JSON value for a table."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(format_cell, value))
    if value is None:
        return format_percent(None)
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def get_metric_titles(metrics: ModelMetrics) -> dict[str, str]:
    """Return the display title of each measured metric, by key."""
    suffixes = dict.fromkeys(("worst_group", "group_mean"), format_group_coverage(dict(metrics)))
    titles = METRIC_TITLES | {"swap_accuracy": "Swapped backgrounds"}
    return {key: titles[key] + suffixes.get(key, "") for key in METRIC_KEYS if getattr(metrics, key) is not None}


def render_audit_report(results: AuditResults, failures: Sequence[FailureExample]) -> str:
    """Render `report.html`. `failures` adds the images to `results.failures`."""
    metric_titles = get_metric_titles(results.model)
    primary_metric = list(metric_titles)[
        -1
    ]  # `METRIC_KEYS` ends with the metrics that are most sensitive to a shortcut
    ranking = sorted(results.mitigations.values(), key=lambda mitigation: -getattr(mitigation, primary_metric))
    return render_template(
        "audit.html",
        results=results,
        verdict_title=VERDICT_TITLES[results.verdict],
        metric_titles=metric_titles,
        split_title=TEST_SPLIT_TITLES[results.evaluated_on],
        primary_metric=primary_metric,
        mitigations_by_level={
            title: [mitigation for mitigation in ranking if mitigation.level == level]
            for level, title in LEVELS.items()
        },
        failures=[(failure.record, _encode_failure_images(failure)) for failure in failures],
        max_row_count=MAX_TABLE_ROW_COUNT,
        format_cell=format_cell,
        encode_mean_heatmap=_encode_mean_heatmap,
    )


def _encode_failure_images(failure: FailureExample) -> dict[str, str]:
    """Return the data URLs of a failure's images, by caption."""
    urls = {}
    if failure.aligned_image is not None:
        urls["correct on an aligned background"] = encode_thumbnail(Image.fromarray(failure.aligned_image))
    if failure.image is not None:
        image = Image.fromarray(failure.image)
        urls["misclassified"] = encode_thumbnail(image)
        if heatmap := failure.record.heatmap:
            urls["evidence for the wrong class"] = encode_heatmap(image, np.array(heatmap) / np.max(heatmap))
    return urls


def _encode_mean_heatmap(heatmap: list[list[float]]) -> str:
    return encode_heatmap(Image.new("RGB", (THUMBNAIL_SIZE, THUMBNAIL_SIZE)), np.array(heatmap) / np.max(heatmap))


def write_study(output_directory: Path, study: Study) -> None:
    """Write `study.html` and `study.json`."""
    report = render_template("audit_study.html", study=study, plot=_plot_study(study), format_cell=format_cell)
    write_atomically(output_directory / "study.html", report)
    write_json(output_directory / "study.json", asdict(study))


def _plot_study(study: Study) -> str:
    """Plot each of `study.plotted` against the rate, as an SVG document."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "sas"}):
        figure = Figure(figsize=(9, 4), layout="constrained")
        axes = figure.subplots()
        rates = [row["rate"] for row in study.table]
        for column in study.plotted:
            axes.plot(rates, [row[column] for row in study.table], marker="o", label=column)
        axes.set(xlabel="Rate of the shortcut in training", ylabel=study.measure, xticks=rates)
        axes.grid(axis="y", alpha=0.3)
        figure.legend(loc="outside right upper", frameon=False)
        buffer = io.StringIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
