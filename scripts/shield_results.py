"""Fill the tables of docs/results/shield.md: the default shield on Waterbirds and other datasets, with its controls.

    python -m scripts.shield_results --waterbirds DIR --corpus DIR --planted TABLE... --plain DATA... --out DIR

Finished runs are cached in --out, so an interrupted call resumes.
"""

import argparse
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from scipy import stats
from tabulate import tabulate

from sas.pipeline.recipes import parse_overrides
from sas.sweeps.export import escape_markdown
from sas.utils.files import write_atomically
from scripts.shield_ablations import (
    NO_ABLATION,
    NO_SWAPS,
    RANDOM_ATTRIBUTES,
    SHOTS_ONLY,
    ExperimentRunner,
    Measurement,
    build_random_image_ablation,
    load_cached_dataset,
)

ADAPTER = {"method": "clip_adapter", "train.views": 1}
LOCAL_LOSS = {"shield.weight": 1, "shield.refit": False, "shield.stand_down": False}
LISTED_ATTRIBUTE_COUNT = 4


def get_values(measurements: Sequence[Measurement], model: str, metric: str) -> np.ndarray:
    """Return one metric per seed. An undefined metric is NaN."""
    return np.array([measurement[model][metric] for measurement in measurements], dtype=float)


def format_mean_and_std(values: np.ndarray) -> str:
    return "n/a" if np.isnan(values).any() else f"{values.mean():.1f} ± {values.std():.1f}"


def format_gain(measurements: Sequence[Measurement], metric: str, reference_model: str = "baseline") -> str:
    """Format the shielded model's mean gain over `reference_model`, paired by seed, with a 95% t interval."""
    gains = get_values(measurements, "shielded", metric) - get_values(measurements, reference_model, metric)
    if np.isnan(gains).any():
        return "n/a"
    half_width = stats.t.ppf(0.975, len(gains) - 1) * stats.sem(gains) if len(gains) > 1 else np.nan
    return f"{gains.mean():+.1f} ({gains.mean() - half_width:+.1f} to {gains.mean() + half_width:+.1f})"


def format_both_models(measurements: Sequence[Measurement], metric: str) -> list[str]:
    return [format_mean_and_std(get_values(measurements, model, metric)) for model in ("baseline", "shielded")]


def format_refit_counts(measurements: Sequence[Measurement]) -> str:
    counts = Counter(measurement["refit"] or "none" for measurement in measurements)
    return ", ".join(f"{refit_name} {count}" for refit_name, count in counts.most_common())


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    header_cells, *row_cells = ([escape_markdown(str(cell)) for cell in row] for row in (header, *rows))
    return tabulate(row_cells, header_cells, tablefmt="github", disable_numparse=True)


def format_group_table(entries: Iterable[tuple[str, Sequence[Measurement], str]]) -> str:
    """Format one row per entry of a title, its measurements and the model variant to report."""
    rows = [
        [
            title,
            format_mean_and_std(get_values(measurements, model, "worst_group")),
            format_gain(measurements, "worst_group") if model == "shielded" else "",
            format_mean_and_std(get_values(measurements, model, "train_weighted")),
        ]
        for title, measurements, model in entries
    ]
    return format_table(["Model", "Worst group", "Gain over the baseline", "Train-weighted"], rows)


def build_waterbirds_table(runner: ExperimentRunner, arguments: argparse.Namespace) -> str:
    measurements = runner.measure_seeds(arguments.waterbirds, {})
    entries = [
        ("Zero-shot", measurements, "zero_shot"),
        ("CoOp", measurements, "baseline"),
        ("+ the refit without neutrality", runner.measure_seeds(arguments.waterbirds, {}, SHOTS_ONLY), "shielded"),
        ("+ the default shield", measurements, "shielded"),
    ]
    return format_group_table(entries)


def build_attribute_table(runner: ExperimentRunner, arguments: argparse.Namespace) -> str:
    rows = [
        [seed, *(", ".join(texts[:LISTED_ATTRIBUTE_COUNT]) for texts in measurement["flagged_attributes"])]
        for seed, measurement in zip(runner.seeds, runner.measure_seeds(arguments.waterbirds, {}), strict=True)
    ]
    return format_table(["Seed", *load_cached_dataset(arguments.waterbirds).classes.names], rows)


def build_control_table(runner: ExperimentRunner, arguments: argparse.Namespace) -> str:
    retrieval = {"pseudo.source": "retrieval", "pseudo.corpus": arguments.corpus}
    controls = {
        "The published loss alone": (LOCAL_LOSS, NO_ABLATION),
        "The published loss, on 10% of classes (one)": (LOCAL_LOSS | {"shield.share": 0.1}, NO_ABLATION),
        "The published loss, retrieved images": (LOCAL_LOSS | retrieval, NO_ABLATION),
        "The refit alone (the default)": ({}, NO_ABLATION),
        "Both": ({"shield.weight": 1}, NO_ABLATION),
        "The refit without swaps": ({}, NO_SWAPS),
        "The refit, retrieved images": (retrieval, NO_ABLATION),
        "The refit, crops, random attributes": ({}, RANDOM_ATTRIBUTES),
        "The refit, retrieved images, random attributes": (retrieval, RANDOM_ATTRIBUTES),
        "The refit, as many corpus images without attributes": ({}, build_random_image_ablation(arguments.corpus)),
    }
    entries = [("CLIP-Adapter", runner.measure_seeds(arguments.waterbirds, ADAPTER), "baseline")]
    for title, (overrides, ablation) in controls.items():
        entries.append((title, runner.measure_seeds(arguments.waterbirds, ADAPTER | overrides, ablation), "shielded"))
    return format_group_table(entries)


def build_few_shot_table(runner: ExperimentRunner, arguments: argparse.Namespace) -> str:
    rows = []
    for shot_count in (1, 2, 4):
        measurements = runner.measure_seeds(arguments.waterbirds, ADAPTER | {"shots": shot_count})
        worst_group = [*format_both_models(measurements, "worst_group"), format_gain(measurements, "worst_group")]
        train_weighted = format_both_models(measurements, "train_weighted")
        rows.append([shot_count, *worst_group, *train_weighted, format_refit_counts(measurements)])
    return format_table(["Shots", "Worst group", "Shielded", "Gain", "Train-weighted", "Shielded", "Refit"], rows)


def build_injected_shortcut_table(runner: ExperimentRunner, arguments: argparse.Namespace) -> str:
    rows = []
    for data_path in arguments.planted:
        measurements = runner.measure_seeds(data_path, ADAPTER, share_candidates=True)
        means = {model: get_values(measurements, model, "worst_group").mean() for model in ("zero_shot", "baseline")}
        accuracies = [f"{means['zero_shot']:.1f}", *format_both_models(measurements, "worst_group")]
        gain = format_gain(measurements, "worst_group", reference_model=max(means, key=means.__getitem__))
        rows.append([data_path.parent.name, *accuracies, gain, format_refit_counts(measurements)])
    header = ["Dataset", "Zero-shot", "Baseline", "Shielded", "Gain over the better of the two", "Refit"]
    return format_table(header, rows)


def build_unmodified_dataset_table(runner: ExperimentRunner, arguments: argparse.Namespace) -> str:
    rows = []
    for data_path in arguments.plain:
        measurements = runner.measure_seeds(data_path, ADAPTER, share_candidates=True)
        accuracies = [*format_both_models(measurements, "accuracy"), format_gain(measurements, "accuracy")]
        counter_errors = [
            format_mean_and_std(100 - get_values(measurements, model, "counter_accuracy"))
            for model in ("baseline", "shielded")
        ]
        rows.append([data_path.stem, *accuracies, *counter_errors, format_refit_counts(measurements)])
    return format_table(["Dataset", "Accuracy", "Shielded", "Gain", "Counter-group error", "Shielded", "Refit"], rows)


def build_selective_table(runner: ExperimentRunner, arguments: argparse.Namespace) -> str:
    rows = []
    for data_path in arguments.plain:
        default_measurements = runner.measure_seeds(data_path, ADAPTER, share_candidates=True)
        if not any(measurement["refit"] for measurement in default_measurements):
            continue  # the default shield skips this dataset
        gains = []
        for class_fraction in (0.1, 1):
            overrides = ADAPTER | LOCAL_LOSS | {"shield.share": class_fraction}
            gains.append(format_gain(runner.measure_seeds(data_path, overrides, share_candidates=True), "accuracy"))
        rows.append([data_path.stem, *gains])
    return format_table(["Dataset", "Gain in accuracy, 10% of classes", "All classes"], rows)


def build_probe_table(runner: ExperimentRunner, arguments: argparse.Namespace) -> str:
    rows = []
    for data_path in (*arguments.planted, *arguments.plain):
        measurements = runner.measure_seeds(data_path, ADAPTER, share_candidates=True)
        # Both lists have one entry per seed and class.
        flagged_texts = [texts for measurement in measurements for texts in measurement["flagged_attributes"]]
        correct_masks = [mask for measurement in measurements for mask in measurement["is_attribute_correct"]]
        text_counts = Counter(chain.from_iterable(flagged_texts))
        name = f"{data_path.stem}, unmodified"
        scores = ["", ""]
        if data_path in arguments.planted:
            name = data_path.parent.name
            precision = sum(map(sum, correct_masks)) / max(1, text_counts.total())
            recall = np.mean([any(mask) for mask in correct_masks])
            scores = [f"{100 * precision:.0f}", f"{100 * recall:.0f}"]
        common_texts = ", ".join(text for text, _ in text_counts.most_common(LISTED_ATTRIBUTE_COUNT))
        rows.append([name, f"{text_counts.total() / len(flagged_texts):.1f}", *scores, common_texts])
    return format_table(["Dataset", "Flagged per class", "Precision", "Recall", "Most often flagged"], rows)


# By the name in the page's `<!-- name -->` markers.
TABLE_BUILDERS = {
    "waterbirds": build_waterbirds_table,
    "attributes": build_attribute_table,
    "controls": build_control_table,
    "few_shots": build_few_shot_table,
    "planted": build_injected_shortcut_table,
    "plain": build_unmodified_dataset_table,
    "selective": build_selective_table,
    "probe_quality": build_probe_table,
}


def replace_tables(page_text: str, tables: Mapping[str, str]) -> str:
    """Replace the table below each `<!-- name -->` marker, and keep the prose."""
    return re.sub(r"<!-- (\w+) -->\n(?:\|.*\n)*", lambda match: f"<!-- {match[1]} -->\n{tables[match[1]]}\n", page_text)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--waterbirds", type=Path, required=True)
    parser.add_argument("--corpus", type=Path, required=True, help="a directory of scene images")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--planted", type=Path, nargs="+", required=True, help="CSV files of `sas data plant`")
    parser.add_argument("--plain", type=Path, nargs="+", required=True, help="unmodified datasets")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--settings", nargs="*", default=[], help="run settings, such as evaluation.split=val")
    parser.add_argument("--only", nargs="+", choices=TABLE_BUILDERS, help="print these tables, and keep the page")
    parser.add_argument("--page", type=Path, default=Path("docs/results/shield.md"))
    arguments = parser.parse_args(argv)
    runner = ExperimentRunner(arguments.out, arguments.seeds, parse_overrides(arguments.settings))
    tables = {}
    for name in arguments.only or TABLE_BUILDERS:
        tables[name] = TABLE_BUILDERS[name](runner, arguments)
        print(tables[name], end="\n\n", flush=True)
    if not arguments.only:
        write_atomically(arguments.page, replace_tables(arguments.page.read_text(encoding="utf-8"), tables))


if __name__ == "__main__":
    main()
