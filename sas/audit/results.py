"""The schema of `audit.json`. Model accuracies are in percent, and all other rates are fractions."""

from dataclasses import dataclass
from typing import Any

from pydantic import Field, field_serializer

from sas.audit.config import AuditConfig
from sas.audit.mitigations.registry import Branch, Level
from sas.audit.reliance import Reliance, Verdict
from sas.runs.results import Accuracy, GroupAccuracy, GroupKey, Record

AUDIT_FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class RelianceResult(Reliance):
    training_groups_guessed: int  # the number of training samples without a group label


class ModelMetrics(Accuracy):
    """The metrics of one model on the test split. The group fields are set if that split has groups."""

    worst_group: float | None = None
    group_mean: float | None = None
    train_weighted: float | None = None
    class_mean_by_group: dict[str, float] = Field(default_factory=dict)
    groups: list[GroupAccuracy] = Field(default_factory=list)
    unmeasured_groups: list[GroupKey] = Field(default_factory=list)
    unknown_group: Accuracy | None = None
    swap_accuracy: float | None = None  # class-mean accuracy on other classes' backgrounds, in an audit without groups


class AuditedModel(ModelMetrics):
    title: str


class MitigationResult(ModelMetrics):
    title: str
    branch: Branch
    level: Level
    labels_used: str
    settings: dict[str, Any]  # the selected hyperparameters
    note: str


class DetectorRecord(Record):
    title: str
    flagged: bool | None  # None if the detector only describes or ranks
    summary: str
    table: list[dict[str, Any]]


class SkippedMethod(Record):
    title: str
    reason: str


class Recommendation(Record):
    mitigation: str  # a key of `AuditResults.mitigations`
    criterion: str  # the name of the validation metric
    validation_scores: dict[str, float]  # that metric, for each mitigation with a linear head
    audited_validation_score: float
    head: str  # the file name of the saved head


class CueResult(Record):
    text: str
    auroc: float  # of its similarity, for the class's training backgrounds against those of other classes
    verified: bool  # it marks the class's backgrounds, and replacing them significantly lowers the class's accuracy


class ClassSwapResult(Record):
    """The accuracy of one class's held-out foregrounds on its own backgrounds and on those of other classes."""

    name: str
    count: int
    aligned_accuracy: float
    conflicting_accuracy: float
    interval: tuple[float, float]  # 95% confidence interval of their difference, as a fraction
    cues: list[CueResult]


class FailureRecord(Record):
    sample: str
    label: str
    group: str | None
    predicted: str
    heatmap: list[list[float]] | None  # the occlusion saliency of the predicted class


class AuditResults(Record):
    """The content of `audit.json`."""

    format: int
    verdict: Verdict
    reliance: RelianceResult
    next_step: str
    recommendation: Recommendation | None
    source: str
    rows: dict[str, int]  # sample counts, by split
    evaluated_on: str  # a key of `sas.audit.splits.TEST_SPLIT_TITLES`
    notes: list[str]
    model: AuditedModel
    other_models: dict[str, ModelMetrics]  # by title
    background_swap: list[ClassSwapResult]  # the evidence for the verdict of an audit without groups
    failures: list[FailureRecord]
    detectors: dict[str, DetectorRecord]
    mitigations: dict[str, MitigationResult]
    skipped: dict[str, SkippedMethod]
    settings: AuditConfig
    versions: dict[str, str]

    def to_json(self) -> dict[str, Any]:
        """Return the object that `audit.json` holds."""
        return self.model_dump(mode="json", exclude_unset=True)

    @field_serializer("settings")
    def _serialize_settings(self, settings: AuditConfig) -> dict[str, Any]:
        return settings.model_dump(mode="json")  # with its defaults, which a later release may change
