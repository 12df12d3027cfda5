"""A run's `report.html`."""

from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np

from sas.config import ModelVariant
from sas.data.attributes import Attributes, ClassAttributes
from sas.data.protocols import EvaluationSplit, Task
from sas.evaluation.estimates import ALIGNED, CONFLICTING
from sas.evaluation.saliency import compute_saliency_map
from sas.evaluation.split_evaluation import SplitEvaluation
from sas.pseudo.types import PseudoCategories
from sas.report.html import encode_heatmap, encode_thumbnail, render_template
from sas.report.summary import MODEL_TITLES, build_metric_rows, get_split_title
from sas.runs.results import RunResults
from sas.utils.progress import track_progress

MAX_ILLUSTRATED_CLASS_COUNT = 40  # keeps the report of 1,000 classes to a few megabytes
MAX_PSEUDO_IMAGE_COUNT = 6  # per attribute
MAX_COUNTER_EXAMPLE_COUNT = 6  # per class
MAX_SALIENCY_EXAMPLE_COUNT = 2  # per class
MAX_SWAP_EXAMPLE_COUNT = 3
SWAP_BACKGROUND_TITLES = {ALIGNED: "a background of its class", CONFLICTING: "a background of another class"}


@dataclass(frozen=True)
class ExampleImage:
    """An evaluated image with each model's prediction."""

    thumbnail_url: str
    title: str
    predictions: dict[ModelVariant, tuple[str, bool]]  # the predicted class name, and whether it is correct
    saliency_urls: dict[ModelVariant, str]


@dataclass(kw_only=True)
class ClassSection:
    """The report's section for one class."""

    class_id: str
    attributes: ClassAttributes
    pseudo_image_urls: dict[str, list[str]] = field(default_factory=dict)  # by attribute
    counter_examples: list[ExampleImage] = field(default_factory=list)
    saliency_examples: list[ExampleImage] = field(default_factory=list)

    @property
    def weight_bars(self) -> list[tuple[str, str, float]]:
        """The text, CSS class and weight of each attribute, by descending weight."""
        roles = {"spurious": self.attributes.spurious, "core": self.attributes.core, "other": self.attributes.non_core}
        bars = [(attribute.text, role, attribute.weight or 0.0) for role in roles for attribute in roles[role]]
        return sorted(bars, key=lambda bar: -bar[2])


def render_run_report(
    results: RunResults,
    task: Task,
    attributes: Attributes,
    pseudo_categories: PseudoCategories,
    evaluation: SplitEvaluation,
) -> str:
    """Return a self-contained HTML page with the metrics and one section per class, by descending SCR.

    Args:
        results: The content of results.json.
        task: The run's task. Examples come from its in-domain split.
        attributes: The attributes of each training class.
        pseudo_categories: The pseudo images to show.
        evaluation: The models and their predictions on the in-domain split.
    """
    split = task.in_domain_split
    sample_labels = np.array([sample.label for sample in split.samples])
    variants = [ModelVariant.BASELINE, ModelVariant.SHIELDED] if results.shield.parts else [ModelVariant.BASELINE]
    sections = {
        label: ClassSection(class_id=class_info.id, attributes=attributes[class_info.id])
        for label, class_info in enumerate(split.classes)
    }
    ranked_labels = sorted(sections, key=lambda label: -sections[label].attributes.scr)
    illustrated_labels = ranked_labels[:MAX_ILLUSTRATED_CLASS_COUNT]
    with track_progress("Writing the report", len(illustrated_labels)) as advance:
        for rank, label in enumerate(illustrated_labels):
            section = sections[label]
            for text in section.attributes.spurious_texts:
                images = pseudo_categories.images.get(text, [])[:MAX_PSEUDO_IMAGE_COUNT]
                section.pseudo_image_urls[text] = [encode_thumbnail(image.view.load()) for image in images]
            # The baseline's errors come first, whether or not the shield corrects them.
            correct_mask = evaluation.predictions[ModelVariant.BASELINE] == label
            class_indices = sorted(np.flatnonzero(sample_labels == label).tolist(), key=correct_mask.__getitem__)
            counter_indices = [index for index in class_indices if evaluation.counter_group_mask[index]]
            section.counter_examples = [
                _build_example(split, evaluation, index, variants, with_saliency=False)
                for index in counter_indices[:MAX_COUNTER_EXAMPLE_COUNT]
            ]
            if rank < results.config.evaluation.saliency_classes:
                section.saliency_examples = [
                    _build_example(split, evaluation, index, variants, with_saliency=True)
                    for index in (counter_indices or class_indices)[:MAX_SALIENCY_EXAMPLE_COUNT]
                ]
            advance(1)
    return render_template(
        "run.html",
        results=results,
        sections=[sections[label] for label in ranked_labels],
        class_names={section.class_id: section.attributes.name for section in sections.values()},
        model_titles=MODEL_TITLES,
        metric_rows=build_metric_rows(results),
        swap_examples=_build_swap_examples(split, evaluation, variants),
        split_title=get_split_title(results),
    )


def _build_swap_examples(
    split: EvaluationSplit, evaluation: SplitEvaluation, variants: list[ModelVariant]
) -> list[list[ExampleImage]]:
    """Return pairs of composites on which the baseline is correct with the aligned background only.

    Classes alternate. The shielded model's predictions do not affect the selection.
    """
    swaps = evaluation.background_swap
    if swaps is None:
        return []
    correct_masks = swaps.predictions[ModelVariant.BASELINE] == swaps.labels
    flipped_mask = correct_masks[ALIGNED] & ~correct_masks[CONFLICTING]
    indices_by_class = [np.flatnonzero(flipped_mask & (swaps.labels == label)) for label in np.unique(swaps.labels)]
    indices = [int(index) for row in zip_longest(*indices_by_class) for index in row if index is not None]

    def build_example(arm: int, index: int) -> ExampleImage:
        predicted_labels = {variant: int(swaps.predictions[variant][arm, index]) for variant in variants}
        predictions = {
            variant: (split.classes[label].name, label == swaps.labels[index])
            for variant, label in predicted_labels.items()
        }
        title = f"{split.classes[int(swaps.labels[index])].name} on {SWAP_BACKGROUND_TITLES[arm]}"
        return ExampleImage(encode_thumbnail(swaps.views[arm][index].load()), title, predictions, {})

    return [[build_example(arm, index) for arm in SWAP_BACKGROUND_TITLES] for index in indices[:MAX_SWAP_EXAMPLE_COUNT]]


def _build_example(
    split: EvaluationSplit,
    evaluation: SplitEvaluation,
    sample_index: int,
    variants: list[ModelVariant],
    with_saliency: bool,
) -> ExampleImage:
    sample = split.samples[sample_index]
    image = evaluation.classifiers[ModelVariant.BASELINE].method.backbone.preprocessing.load_resized_image(sample.view)
    predictions = {}
    saliency_urls = {}
    for variant in variants:
        predicted_label = int(evaluation.predictions[variant][sample_index])
        predictions[variant] = split.classes[predicted_label].name, predicted_label == sample.label
        if with_saliency:
            classifier = evaluation.classifiers[variant]
            saliency_map = compute_saliency_map(classifier, sample.view, evaluation.label_spaces[variant], sample.label)
            saliency_urls[variant] = encode_heatmap(image, saliency_map)
    return ExampleImage(encode_thumbnail(image), sample.path.name, predictions, saliency_urls)
