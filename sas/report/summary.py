"""A run's result in words, and the rows of its metric table."""

from collections.abc import Mapping, Sequence
from statistics import mode
from typing import Any

from sas.config import ModelVariant
from sas.data.attributes import Attributes, ClassAttributes
from sas.data.dataset import SPLIT_TITLES
from sas.runs.results import Difference, RunResults

MODEL_TITLES = {
    ModelVariant.ZERO_SHOT: "Zero-shot",
    ModelVariant.BASELINE: "Baseline",
    ModelVariant.SHIELDED: "Shielded",
}
METRIC_TITLES = {
    "accuracy": "Accuracy",
    "counter_accuracy": "Counter group",
    "worst_group": "Worst group",
    "group_mean": "Group mean",
    "train_weighted": "Train-weighted",
    "harmonic_mean": "Harmonic mean",
    "target_mean": "Target mean",
}
MAX_SUMMARY_CLASS_COUNT = 2
MAX_SUMMARY_ATTRIBUTE_COUNT = 3


def format_run_summary(results: RunResults, attributes: Attributes) -> str:
    """Describe the probe's findings, the shield's effect and, for a classifier, the background swap."""
    summary = _format_shield_summary(results, attributes)
    return f"{summary} {_format_swap_summary(results)}" if results.background_swap else summary


def _format_shield_summary(results: RunResults, attributes: Attributes) -> str:
    """Name the spurious attributes, and the shield's effect on accuracy."""
    flagged_classes = [class_attributes for class_attributes in attributes.values() if class_attributes.spurious]
    if flagged_classes:
        summary = _format_links(results, flagged_classes)
    elif results.config.classifier:  # its refit does not depend on the attributes
        summary = "No attribute is flagged as spurious, so no cue is named"
    else:
        return _format_unflagged_summary(results, attributes)
    if not results.shield.parts:
        conjunction = "but" if flagged_classes else "and"
        return f"{summary}, {conjunction} the run keeps the baseline: {mode(results.shield.unshielded.values())}."
    subject = "On the validation images, the shield" if get_split_title(results) == "validation" else "The shield"
    return f"{summary}. {subject} ({_join_words(results.shield.parts)}) takes {_format_changes(results)}."


def _format_links(results: RunResults, flagged_classes: Sequence[ClassAttributes]) -> str:
    """Name the classes with the highest SCR and their spurious attributes."""
    ranked_classes = sorted(flagged_classes, key=lambda class_attributes: -class_attributes.scr)
    links = [
        f"{class_attributes.name} with {_join_words(class_attributes.spurious_texts[:MAX_SUMMARY_ATTRIBUTE_COUNT])}"
        for class_attributes in ranked_classes[:MAX_SUMMARY_CLASS_COUNT]
    ]
    subject = "Your attribute file" if results.config.attributes else "The probe"
    summary = f"{subject} links {', and '.join(links)}"
    if unlisted_count := len(flagged_classes) - len(links):
        summary += f" ({unlisted_count} more classes are flagged)"
    return summary


def _format_changes(results: RunResults) -> str:
    """Describe the change of the worst-group accuracy, or else the counter group's, and of the overall accuracy."""
    baseline = results.models[ModelVariant.BASELINE]
    shielded = results.models[ModelVariant.SHIELDED]
    titles = {}
    if baseline.worst_group is not None:
        titles["worst_group"] = f"worst-group accuracy{format_group_coverage(dict(baseline))}"
    elif baseline.counter_accuracy is not None:
        titles["counter_accuracy"] = "counter-group accuracy"
    titles["accuracy"] = "overall accuracy"
    return _join_words(
        [
            f"{title} from {getattr(baseline, key):.1f}% to {getattr(shielded, key):.1f}% "
            f"({_format_gain(results.gains[key])})"
            for key, title in titles.items()
        ]
    )


def _format_gain(gain: Difference) -> str:
    low, high = gain.interval
    conclusion = "" if low > 0 else ": a loss" if high < 0 else ": no evidence of a gain"
    return f"{gain.count} images; {gain.value:+.1f} points, 95% interval {low:+.1f} to {high:+.1f}{conclusion}"


def _format_swap_summary(results: RunResults) -> str:
    assert results.background_swap
    models = results.background_swap.models
    variants = [ModelVariant.BASELINE, ModelVariant.SHIELDED] if results.shield.parts else [ModelVariant.BASELINE]
    changes = []
    for variant in variants:
        metrics = models[variant]
        low, high = metrics.reliance.interval
        changes.append(
            f"the {variant} classifier from {metrics.aligned_accuracy:.1f}% to {metrics.conflicting_accuracy:.1f}% "
            f"(95% interval of the drop {low:.1f} to {high:.1f} points{'' if low > 0 else ': no evidence of reliance'})"
        )
    return (
        f"Moving {models[ModelVariant.BASELINE].reliance.count} held-out foregrounds from their class's backgrounds to "
        f"another class's takes {_join_words(changes)}."
    )


def _format_unflagged_summary(results: RunResults, attributes: Attributes) -> str:
    config = results.config
    tested_texts = {
        attribute.text for class_attributes in attributes.values() for attribute in class_attributes.non_core
    }
    if config.probe.skip and not tested_texts:
        return "Probing was skipped, so nothing was tested and the run keeps the baseline."
    source = "in the attribute file" if config.attributes else f"that {config.mllm.model} named"
    return (
        f"None of the {len(tested_texts)} non-core attributes {source} for {len(attributes)} classes is flagged as "
        "spurious, so the run keeps the baseline. A cue that was never named was not tested: to shield one that you "
        "suspect, add it under `spurious` in attributes.yaml and run the same command again, or pass attributes=FILE."
    )


def _join_words(words: Sequence[str]) -> str:
    """Join as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def get_split_title(results: RunResults) -> str:
    """Return the name of the evaluated split, such as "test" or "validation"."""
    return SPLIT_TITLES[results.evaluated_on or results.config.evaluation.split]


def format_group_coverage(metrics: Mapping[str, Any]) -> str:
    """Return a title suffix such as " (3 of 4 pairs)", or "" if every (class, group) pair is measured."""
    measured_count = len(metrics.get("groups", []))
    missing_count = len(metrics.get("unmeasured_groups", []))
    return f" ({measured_count} of {measured_count + missing_count} pairs)" if missing_count else ""


def build_metric_rows(results: RunResults) -> list[tuple[str, list[float | None]]]:
    """Return the title of each metric that the run has, with its value for each model of `MODEL_TITLES`."""
    model_metrics = [results.models[variant] for variant in MODEL_TITLES]
    baseline = results.models[ModelVariant.BASELINE]
    rows = []
    for name, split_metrics in baseline.splits.items():
        suffix = " (validation)" if split_metrics.evaluated_on == "val" else ""
        rows.append((f"Accuracy, {name}{suffix}", [metrics.splits[name].accuracy for metrics in model_metrics]))
    for key, title in METRIC_TITLES.items():
        if key in baseline.model_fields_set and not (baseline.splits and key == "accuracy"):
            suffix = format_group_coverage(dict(baseline)) if key in ("worst_group", "group_mean") else ""
            rows.append((title + suffix, [getattr(metrics, key) for metrics in model_metrics]))
    return rows
