"""One audit: the verdict, every detector and mitigation that the inputs allow, and the recommendation."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from importlib.metadata import version
from typing import Any

import numpy as np

from sas.audit.config import AuditConfig
from sas.audit.cross_fitting import predict_out_of_fold
from sas.audit.dataset import (
    TEST,
    TRAIN,
    VALIDATION,
    EmbeddingDataset,
    NotApplicableError,
    compute_group_means,
    concatenate_datasets,
    count_groups,
)
from sas.audit.detectors.base import DetectorContext
from sas.audit.detectors.registry import DETECTORS
from sas.audit.failures import FailureExample, collect_swap_failures, collect_test_failures
from sas.audit.inputs import AuditInputs
from sas.audit.intervention import Intervention, predict_swaps, run_intervention
from sas.audit.linear_probe import apply_scaler
from sas.audit.mitigations.base import Candidate, MitigationContext
from sas.audit.mitigations.registry import MITIGATIONS, get_mitigation
from sas.audit.mitigations.resampling import embed_background_swaps
from sas.audit.recommendation import SelectionSet, describe_next_step, select_mitigation, serialize_head
from sas.audit.reliance import Reliance, count_outcomes, estimate_reliance, get_untestable_reason
from sas.audit.results import (
    AUDIT_FORMAT_VERSION,
    AuditedModel,
    AuditResults,
    DetectorRecord,
    MitigationResult,
    ModelMetrics,
    Recommendation,
    RelianceResult,
    SkippedMethod,
)
from sas.audit.splits import TEST_SPLIT_TITLES, assign_splits
from sas.data.groups import describe_coverage
from sas.errors import SasError
from sas.evaluation.estimates import CONFLICTING
from sas.evaluation.metrics import compute_accuracy, compute_group_metrics
from sas.utils.progress import track_progress

TEST_COUNT_KEYS = {"val": "held_out_validation", "test_and_val": "test_and_validation"}  # by test origin


@dataclass(frozen=True)
class AuditOutputs:
    results: AuditResults
    failures: list[FailureExample]
    head_file: bytes | None  # the content of head.npz


class AuditRunner:
    """Split and standardize `inputs`, and run the parts of an audit on them."""

    def __init__(self, inputs: AuditInputs, config: AuditConfig) -> None:
        self.inputs = inputs
        self.config = config
        self.assignment = assign_splits(inputs, config.seed)
        self.split_indices = {
            split: np.flatnonzero(self.assignment.splits == split) for split in (TRAIN, VALIDATION, TEST)
        }
        train, validation, test = (inputs.dataset[indices] for indices in self.split_indices.values())
        self.context = MitigationContext.from_splits(
            train,
            validation,
            inputs.class_names,
            seed=config.seed,
            steps=config.steps,
            ssa_config=config.ssa.model_copy(update={"seed": config.seed + config.ssa.seed}),
            prompts=inputs.prompts,
        )
        if not test:
            raise SasError(f"{inputs.name} has too few independent samples to hold out a test split. Add more.")
        self.test = apply_scaler(self.context.scaler, test)
        self.intervention: Intervention | None = None  # set by `run` if there are images and no groups
        self.candidates: dict[str, Candidate] = {}  # the fitted mitigations, by name

    def run(self) -> AuditOutputs:
        """Run the reliance test, all detectors and the configured mitigations, and recommend a mitigation."""
        reliance = self.estimate_reliance()
        if self.inputs.images and not self.inputs.value_names:
            try:
                self.intervention = run_intervention(self.detector_context)
                reliance = self.intervention.reliance
            except NotApplicableError as error:
                reliance = replace(reliance, reason=f"{reliance.reason} {error}")
        detector_context = replace(self.detector_context, reliance=reliance)
        mitigation_names = list(MITIGATIONS) if self.config.mitigations is None else self.config.mitigations
        detectors = {}
        mitigations = {}
        skipped = {}
        with track_progress("Auditing", len(DETECTORS) + len(mitigation_names)) as advance:
            for name, detector in DETECTORS.items():
                try:
                    detectors[name] = DetectorRecord(title=detector.title, **asdict(detector.detect(detector_context)))
                except NotApplicableError as error:
                    skipped[name] = SkippedMethod(title=detector.title, reason=str(error))
                advance(1)
            for name in mitigation_names:
                try:
                    mitigations[name] = self.run_mitigation(name)
                except NotApplicableError as error:
                    skipped[name] = SkippedMethod(title=get_mitigation(name).title, reason=str(error))
                advance(1)

        recommendation, next_step = self._recommend_mitigation(reliance)
        if self.intervention and reliance.verdict == "detected":
            failures = collect_swap_failures(detector_context, self.intervention.swaps, self.intervention.predictions)
        else:
            failures = collect_test_failures(detector_context, self.predictions)
        origin = self.assignment.test_origin
        model = AuditedModel(
            title=self.inputs.model_title,
            **self.compute_metrics(
                detector_context.correct_mask, self.intervention.predictions if self.intervention else None
            ),
        )
        coverage_notes = describe_coverage(
            [(group.class_id, group.group) for group in model.unmeasured_groups],
            int((~self.test.has_attribute).sum()) if self.inputs.value_names else 0,
            f"{TEST_SPLIT_TITLES[origin]} samples",
        )
        unlabeled_count = int((~self.context.train.has_attribute).sum())
        results = AuditResults(
            format=AUDIT_FORMAT_VERSION,
            verdict=reliance.verdict,
            reliance=RelianceResult(**asdict(reliance), training_groups_guessed=unlabeled_count),
            next_step=next_step,
            recommendation=recommendation,
            source=self.inputs.name,
            rows={
                "train": len(self.context.train),
                "validation": len(self.context.validation),
                TEST_COUNT_KEYS.get(origin, "test"): len(self.test),
            },
            evaluated_on=origin,
            notes=self.assignment.notes + coverage_notes,
            model=model,
            other_models={
                title: ModelMetrics(**self.compute_metrics(predictions[self.split_indices[TEST]] == self.test.labels))
                for title, predictions in self.inputs.other_predictions.items()
            },
            background_swap=self.intervention.class_results if self.intervention else [],
            failures=[failure.record for failure in failures],
            detectors=detectors,
            mitigations=mitigations,
            skipped=skipped,
            settings=self.config,
            versions={name: version(name) for name in ("sas", "torch", "scikit-learn")},
        )
        return AuditOutputs(
            results, failures, self._serialize_head(recommendation.mitigation) if recommendation else None
        )

    @cached_property
    def detector_context(self) -> DetectorContext:
        return DetectorContext(
            inputs=self.inputs,
            config=self.config,
            split_indices=self.split_indices,
            training=self.context,
            test=self.test,
            correct_mask=self.predictions[self.split_indices[TEST]] == self.test.labels,
        )

    @cached_property
    def predictions(self) -> np.ndarray:
        """The audited model's class index for every sample."""
        if self.inputs.predictions is not None:
            return self.inputs.predictions
        return self.context.erm_head(self.context.scaler.transform(self.inputs.dataset.features)).argmax(1)

    def estimate_reliance(self) -> Reliance:
        """Test for reliance on the labeled attribute, on every labeled sample that has an out-of-sample prediction."""
        inputs = self.inputs
        shape = len(inputs.class_names), len(inputs.value_names)
        splits = self.assignment.splits
        evaluated_mask = np.isin(splits, [VALIDATION, TEST])
        held_out_counts = count_groups(inputs.dataset[evaluated_mask], shape)
        predictions = self.predictions.copy()
        if inputs.predictions is not None:
            evaluated_mask |= (inputs.splits == TRAIN).all()  # no split marks the model's training samples
        elif self.assignment.test_origin == "holdout" or get_untestable_reason(
            held_out_counts, inputs.class_names, inputs.value_names
        ):
            # A supplied test split may follow another distribution, so training samples join it only if necessary.
            train_indices = self.split_indices[TRAIN]
            cluster_ids = self.assignment.cluster_ids[train_indices]
            predictions[train_indices] = predict_out_of_fold(self.context.train, cluster_ids, self.context.train_config)
            evaluated_mask[train_indices] = predictions[train_indices] >= 0
        correct_mask = predictions == inputs.dataset.labels
        outcomes = count_outcomes(inputs.dataset[evaluated_mask], correct_mask[evaluated_mask], shape)
        if reason := get_untestable_reason(outcomes.counts, inputs.class_names, inputs.value_names):
            return Reliance(reason=reason)
        try:
            train = self.context.grouped_train
        except NotApplicableError:  # without pseudo-labels, the labeled training samples give the association
            train = self.context.train
        train_counts = count_groups(train, shape)
        return estimate_reliance(
            train_counts, outcomes, inputs.class_names, inputs.value_names, self.config.threshold, self.config.seed
        )

    def run_mitigation(self, name: str) -> MitigationResult:
        """Fit the mitigation `name` and evaluate it on the test split. May raise `NotApplicableError`."""
        mitigation = get_mitigation(name)
        context = self.context
        if name == "background_swap" and (swapped := self._embed_training_swaps()):
            context = replace(context, swapped=apply_scaler(context.scaler, swapped))
        candidate = mitigation.fit(context)
        self.candidates[name] = candidate
        level, labels_used = mitigation.describe_supervision(context)
        swap_predictions = None
        if self.intervention:
            swap_features = context.scaler.transform(self.intervention.swaps.dataset.features)
            swap_predictions = candidate.predict(swap_features).argmax(1)
        return MitigationResult(
            title=mitigation.title,
            branch=mitigation.branch,
            level=level,
            labels_used=labels_used,
            settings=candidate.settings,
            note=candidate.note,
            **self.compute_metrics(self.test.get_correct_mask(candidate.predict), swap_predictions),
        )

    def _embed_training_swaps(self) -> EmbeddingDataset | None:
        images = self.inputs.images
        train_indices = self.split_indices[TRAIN]
        if images and images.load_foreground_masks:
            fill_color = self.detector_context.fill_color
            return embed_background_swaps(
                images, train_indices, self.inputs.dataset.labels, fill_color, self.config.seed
            )
        if self.intervention:
            return self.intervention.swapper.build_swaps(train_indices, self.config.pixels.swaps).dataset
        return None

    def _recommend_mitigation(self, reliance: Reliance) -> tuple[Recommendation | None, str]:
        """Return the recommendation, if validation data allows one, and the text of the next step."""
        obstacle = "No mitigation with a linear head was fitted; see the setting 'mitigations'."
        try:
            selection = self._build_selection_set(reliance)
            recommendation = select_mitigation(self.candidates, selection) if selection else None
        except NotApplicableError as error:
            recommendation = None
            obstacle = str(error)
        return recommendation, describe_next_step(reliance, recommendation, obstacle)

    def _build_selection_set(self, reliance: Reliance) -> SelectionSet | None:
        """Collect validation samples that conflict with the shortcut. Return None if there is nothing to select."""
        validation = self.context.validation
        validation_indices = self.split_indices[VALIDATION]
        correct_mask = self.predictions[validation_indices] == validation.labels
        if self.intervention:
            if reliance.verdict == "not_detected" or not self.candidates:
                return None
            swaps = self.intervention.swapper.build_swaps(validation_indices, self.config.pixels.swaps)
            # The original images form a third group per class, so a head that suits only composites cannot win.
            return SelectionSet(
                concatenate_datasets(validation, apply_scaler(self.context.scaler, swaps.dataset)),
                np.r_[correct_mask, predict_swaps(self.detector_context, swaps) == swaps.dataset.labels],
                "worst-class validation accuracy over original and swapped backgrounds",
            )
        if not self.inputs.value_names:
            alternative = "" if self.inputs.images else ", or audit the images instead of their embeddings"
            raise NotApplicableError(f"Give the groups of some samples{alternative}.")
        if not validation.has_conflicting_samples:
            raise NotApplicableError(
                "No class has validation samples with two attribute values, so validation cannot rank mitigations. "
                "Add labeled conflicting samples to the validation split."
            )
        return SelectionSet(
            self.context.labeled_validation, correct_mask[validation.has_attribute], self.context.describe_scorer()
        )

    def _serialize_head(self, name: str) -> bytes:
        head_input = MITIGATIONS[name].head_input
        assert head_input
        return serialize_head(self.candidates[name].predict, head_input, self.context.scaler, self.inputs.class_names)

    def compute_metrics(self, correct_mask: np.ndarray, swap_predictions: np.ndarray | None = None) -> dict[str, Any]:
        """Compute the fields of `ModelMetrics` from a model's test correctness and its predictions on the swaps."""
        labeled_pairs = {(label, name) for label, name in self._get_pairs(self.inputs.dataset) if name is not None}
        metrics = compute_group_metrics(
            correct_mask,
            self._get_pairs(self.test),
            self._get_pairs(self.context.train),
            self.inputs.dataset_pairs | labeled_pairs,
        )
        for group in metrics.get("groups", []) + metrics.get("unmeasured_groups", []):
            group["class"] = self.inputs.class_names[group["class"]]
        if self.intervention and swap_predictions is not None:
            swapped = self.intervention.swaps.dataset
            mask = swapped.attributes == CONFLICTING
            class_accuracies = compute_group_means(swapped.labels[mask], (swap_predictions == swapped.labels)[mask])
            metrics["swap_accuracy"] = 100 * float(class_accuracies.mean())
        return compute_accuracy(correct_mask) | metrics

    def _get_pairs(self, dataset: EmbeddingDataset) -> list[tuple[int, str | None]]:
        value_names = [*self.inputs.value_names, None]  # UNKNOWN is -1, so it indexes None
        return [(label, value_names[value]) for label, value in np.c_[dataset.labels, dataset.attributes].tolist()]
