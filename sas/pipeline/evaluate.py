"""Stage 4: the metrics of the zero-shot, baseline and shielded models, and `results.json`."""

import platform
from collections.abc import Mapping
from importlib.metadata import version
from statistics import harmonic_mean

import numpy as np
from pydantic_core import to_jsonable_python

from sas.config import ModelVariant
from sas.data.attributes import Attributes
from sas.data.classes import LabelSpace
from sas.data.dataset import SPLIT_TITLES, get_views
from sas.data.protocols import EvaluationSplit
from sas.evaluation.classifier import Classifier, score_views
from sas.evaluation.metrics import compute_counter_group_mask, compute_gains, compute_metrics
from sas.evaluation.split_evaluation import SplitEvaluation
from sas.methods.building import build_method
from sas.pipeline.context import RunContext
from sas.pipeline.data_warnings import collect_data_warnings, collect_image_warnings
from sas.pipeline.intervention import evaluate_background_swap
from sas.pipeline.probe import attach_attribute_pool
from sas.pipeline.train import TrainedModels
from sas.pseudo.types import PseudoCategories
from sas.report.summary import format_run_summary
from sas.runs.results import (
    BackboneSummary,
    BackgroundSwapSummary,
    CounterGroupSummary,
    Difference,
    Metrics,
    RunDependencies,
    RunResults,
    ShieldSummary,
    SwapMetrics,
)
from sas.utils.files import FORMAT_VERSION

RECORDED_PACKAGES = (
    "sas",
    "torch",
    "transformers",
    "open_clip_torch",
    "diffusers",
    "accelerate",
    "peft",
    "scikit-learn",
)
NO_SWAP_NOTE = (
    "The classifier was not tested with swapped backgrounds: that requires two classes with held-out images and a "
    "separable foreground (shield.stand_down=false also tests scenes and textures)."
)


def run_evaluate_stage(
    context: RunContext, attributes: Attributes, models: TrainedModels
) -> dict[str, SplitEvaluation]:
    """Evaluate the three models on each split of the task. The first entry is the split of the training classes."""
    zero_shot_method = build_method("zero_shot", {}, context.backbone, context.task.training.classes)
    classifiers = {
        ModelVariant.ZERO_SHOT: Classifier(zero_shot_method),
        ModelVariant.BASELINE: Classifier(models.baseline.method),
        ModelVariant.SHIELDED: Classifier(models.shielded.method, models.refit),
    }
    evaluations = {}
    for name, split in context.task.splits.items():
        label_spaces = dict.fromkeys(classifiers, attach_attribute_pool(context, split.classes, attributes, True))
        if models.has_cleaned_pool:
            label_spaces[ModelVariant.SHIELDED] = attach_attribute_pool(context, split.classes, attributes, False)
        evaluations[name] = _evaluate_split(context, split, classifiers, label_spaces, attributes)
    return evaluations


def _evaluate_split(
    context: RunContext,
    split: EvaluationSplit,
    classifiers: dict[ModelVariant, Classifier],
    label_spaces: dict[ModelVariant, LabelSpace],
    attributes: Attributes,
) -> SplitEvaluation:
    views = get_views(split.samples)
    scorers = {variant: (classifier.method, label_spaces[variant]) for variant, classifier in classifiers.items()}
    description = f"Classifying {SPLIT_TITLES[split.origin]} images"
    scores = score_views(scorers.values(), views, description=description, distributed=context.distributed)
    assert scores.features is not None
    predictions = {}
    for variant, classifier in classifiers.items():
        logits = scores.logits[scorers[variant]]
        if classifier.refit:
            logits = classifier.apply_refit(logits.to(scores.features.device), scores.features, label_spaces[variant])
        predictions[variant] = logits.argmax(dim=1).cpu().numpy()

    task = context.task
    is_in_domain = split is task.in_domain_split
    counter_group_mask = np.zeros(len(views), dtype=bool)
    if is_in_domain:
        threshold = context.config.evaluation.counter_threshold
        counter_group_mask = compute_counter_group_mask(
            split.samples, task.training.shots, split.classes, attributes, context.backbone, threshold
        )
    train_samples = task.full_train_samples if is_in_domain else ()
    metrics = {
        variant: compute_metrics(
            labels, split.samples, split.classes, counter_group_mask, train_samples, split.dataset_pairs
        )
        for variant, labels in predictions.items()
    }
    return SplitEvaluation(
        classifiers=classifiers,
        label_spaces=label_spaces,
        counter_group_mask=counter_group_mask,
        predictions=predictions,
        metrics=metrics,
        gains=compute_gains(
            predictions[ModelVariant.BASELINE], predictions[ModelVariant.SHIELDED], split.samples, counter_group_mask
        ),
        background_swap=evaluate_background_swap(context, attributes, classifiers) if context.classifier else None,
    )


def build_run_results(
    context: RunContext,
    attributes: Attributes,
    pseudo_categories: PseudoCategories,
    models: TrainedModels,
    evaluations: Mapping[str, SplitEvaluation],
    dependencies: RunDependencies,
) -> RunResults:
    """Collect the outputs of the four stages into the content of results.json. `timings` is left empty."""
    config = context.config
    task = context.task
    backbone = context.backbone
    classes = task.training.classes
    notes = collect_data_warnings(task, config, compare_pixels=True)
    notes += collect_image_warnings(task, context.backbone.preprocessing)
    if models.refit and any(info.trained_index is None for split in task.splits.values() for info in split.classes):
        notes.append("The refit leaves classes that it was not fitted on unchanged by construction.")
    in_domain_evaluation = next(iter(evaluations.values()))
    swap_evaluation = in_domain_evaluation.background_swap
    if context.classifier and not swap_evaluation:
        notes.append(NO_SWAP_NOTE)
    samples = task.sample_records
    results = RunResults(
        format=FORMAT_VERSION,
        finding="",
        dataset=task.dataset.name,
        published_data=task.is_published,
        evaluated_on=task.in_domain_split.origin,
        models={variant: _combine_split_metrics(context, evaluations, variant) for variant in ModelVariant},
        gains={name: Difference(**gain) for name, gain in in_domain_evaluation.gains.items()},
        shield=ShieldSummary(
            parts=models.shield_parts,
            local_loss_classes=[classes[label].id for label in models.local_loss_labels],
            refit_classes=[classes[label].id for label in models.refit_labels],
            refit_margin=models.refit.margin if models.refit else None,
            unshielded={classes[label].id: reason for label, reason in models.skip_reasons.items()},
            pseudo_images={attribute: len(images) for attribute, images in pseudo_categories.images.items()},
        ),
        # The attributes that the shield trains against also define the counter group.
        counter_group=CounterGroupSummary(threshold=config.evaluation.counter_threshold, independent_of_shield=False),
        notes=notes,
        fast_paths=["cached views"] if config.train.views else [],
        classes={class_info.id: class_info.prompt for class_info in classes},
        backbone=BackboneSummary(name=backbone.name, revision=backbone.revision, precision=backbone.hardware.precision),
        preprocessing=to_jsonable_python(backbone.preprocessing),
        config=config,
        versions={"python": platform.python_version(), **{name: version(name) for name in RECORDED_PACKAGES}},
        algorithm_version=dependencies.algorithm_version,
        fingerprint=dependencies.fingerprint,
        dependencies=dependencies,
        shots=samples["shots"],
        validation_shots=samples["validation_shots"],
        mllm_calls=context.mllm_client.call_count,
        timings={},
        training_seconds={variant: trained.seconds for variant, trained in models.by_variant.items()},
    )
    if swap_evaluation:
        swap_summary = BackgroundSwapSummary(
            classes=[classes[label].id for label in np.unique(swap_evaluation.labels).tolist()],
            models={variant: SwapMetrics(**metrics) for variant, metrics in swap_evaluation.metrics.items()},
        )
        results = results.model_copy(update={"background_swap": swap_summary})
    return results.model_copy(update={"finding": format_run_summary(results, attributes)})


def _combine_split_metrics(
    context: RunContext, evaluations: Mapping[str, SplitEvaluation], variant: ModelVariant
) -> Metrics:
    """Return one model's in-domain metrics, with those of every split and their mean if there are several."""
    metrics_by_split = {name: evaluation.metrics[variant] for name, evaluation in evaluations.items()}
    metrics = dict(next(iter(metrics_by_split.values())))
    if len(evaluations) > 1:
        metrics["splits"] = {
            name: split_metrics | {"evaluated_on": context.task.splits[name].origin}
            for name, split_metrics in metrics_by_split.items()
        }
        accuracies = [split_metrics["accuracy"] for split_metrics in metrics_by_split.values()]
        if context.config.protocol == "base_to_new":
            metrics["harmonic_mean"] = float(harmonic_mean(accuracies))
        else:
            metrics["target_mean"] = float(np.mean(accuracies[1:]))
    return Metrics.model_validate(metrics)
