"""The schema of `results.json`. Accuracies are in percent."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_serializer

from sas.config import ModelVariant, RunConfig
from sas.data.dataset import Origin, SampleRecords
from sas.utils.files import hash_json


class Record(BaseModel):
    """A JSON object. A field that was never set is left out of the file."""

    model_config = ConfigDict(frozen=True, extra="allow", serialize_by_alias=True)


class Accuracy(Record):
    accuracy: float | None  # None if `count` is 0
    count: int
    interval: tuple[float, float] | None  # 95% Wilson interval


class GroupKey(Record):
    class_id: str = Field(alias="class")
    group: str


class GroupAccuracy(Accuracy, GroupKey):
    """The accuracy on one (class, group) pair."""


class Metrics(Accuracy):
    """The metrics of one model on one split."""

    counter_accuracy: float | None
    counter_count: int
    counter_interval: tuple[float, float] | None
    per_class: dict[str, Accuracy]
    # Set if the split has groups.
    worst_group: float | None = None
    group_mean: float | None = None
    train_weighted: float | None = None
    class_mean_by_group: dict[str, float] = {}
    groups: list[GroupAccuracy] = []
    unmeasured_groups: list[GroupKey] = []
    unknown_group: Accuracy | None = None
    # Set if the protocol has several splits. The fields above then describe the first.
    splits: dict[str, Metrics] = {}
    harmonic_mean: float | None = None
    target_mean: float | None = None
    evaluated_on: Origin | None = None  # set in each entry of `splits`


class Difference(Record):
    """A difference of two accuracies, in percentage points."""

    value: float
    count: int  # for the worst group, the images in the baseline's worst group
    interval: tuple[float, float]  # 95%, paired


class SwapMetrics(Record):
    """One model's class-balanced accuracy on held-out foregrounds with replaced backgrounds."""

    aligned_accuracy: float  # on backgrounds of the foreground's class
    conflicting_accuracy: float  # on backgrounds of other classes
    reliance: Difference  # aligned minus conflicting accuracy


class BackgroundSwapSummary(Record):
    classes: list[str]  # the ids of the tested classes
    models: dict[ModelVariant, SwapMetrics]  # the baseline and the shielded model


class ShieldSummary(Record):
    parts: list[str]
    local_loss_classes: list[str]
    refit_classes: list[str]
    refit_margin: float | None
    unshielded: dict[str, str]  # the reason, by class id
    pseudo_images: dict[str, int]  # the image count, by attribute


class CounterGroupSummary(Record):
    threshold: float
    independent_of_shield: bool


class BackboneSummary(Record):
    name: str
    revision: str
    precision: str


class RunDependencies(Record):
    """Everything that can change a run's results. `sas.pipeline.dependencies` computes it."""

    algorithm_version: int
    settings: dict[str, Any]  # by dotted key, without those at their default
    option_files: dict[str, str]  # content hashes of the files that the method's options name
    precision: str  # the resolved value, never "auto"
    dataset: str  # hash of all that is independent of the seed: classes, labels, groups, splits and evaluated images
    shots: str  # hash of the training and validation shots
    attributes: str  # hash of the run's attributes.yaml
    supplied_attributes: str | None  # hash of the file that `attributes=` names
    corpus: str | None
    models: dict[str, str]  # revisions, by role
    code: dict[str, str]  # hashes of the modules that differ from the release

    @property
    def fingerprint(self) -> str:
        return hash_json(self.model_dump(mode="json", exclude_none=True))

    def is_compatible_with(self, recorded: RunDependencies) -> bool:
        """Return whether a result with the `recorded` dependencies is valid for these, on any host."""
        # `precision=auto` depends on the host, and an explicit precision is among the settings.
        ignored_fields: dict[str, Any] = {"precision": True}
        if self.supplied_attributes is None:  # the run's copy replaces a supplied file that no longer exists
            ignored_fields["supplied_attributes"] = True
        if "mllm" not in self.models:  # this host may lack the MLLM
            ignored_fields["models"] = {"mllm"}
        return self.model_dump(exclude=ignored_fields) == recorded.model_dump(exclude=ignored_fields)


class RunResults(Record):
    """The content of `results.json`. Files of the first release lack the fields that have a default."""

    format: int
    finding: str  # the result in words
    dataset: str
    published_data: bool  # whether every dataset is a benchmark with its published sample counts
    evaluated_on: Origin | None = None
    models: dict[ModelVariant, Metrics]
    gains: dict[str, Difference] = {}  # shielded minus baseline on the first split, by the name of the metric
    background_swap: BackgroundSwapSummary | None = None  # set in a run with a classifier, unless its images are scenes
    shield: ShieldSummary
    counter_group: CounterGroupSummary
    notes: list[str]
    fast_paths: list[str]
    classes: dict[str, str]  # the prompt, by class id
    backbone: BackboneSummary
    preprocessing: dict[str, Any]
    config: RunConfig
    versions: dict[str, str]
    algorithm_version: int = 1
    fingerprint: str
    dependencies: RunDependencies | None = None
    shots: SampleRecords
    validation_shots: SampleRecords
    mllm_calls: int
    timings: dict[str, float]  # seconds, by stage
    training_seconds: dict[ModelVariant, float]

    def to_json(self) -> dict[str, Any]:
        """Return the object that `results.json` holds."""
        return self.model_dump(mode="json", exclude_unset=True)

    @field_serializer("config")
    def _serialize_config(self, config: RunConfig) -> dict[str, Any]:
        return config.model_dump(mode="json")  # with its defaults, which a later release may change
