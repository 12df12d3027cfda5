"""The settings of a run. This module imports no model library, so that a mistyped key fails at once."""

from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from sas.settings import Settings

CLASSIFIER_METHOD = "classifier"  # the value of `method` in a run with `classifier=`
DEFAULT_MLLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_TEMPERATURE = 0.7
DEFAULT_DIFFUSION_MODEL = "stable-diffusion-v1-5/stable-diffusion-v1-5"
# These change no result. The effect of `data.layout` is recorded in the classes and samples themselves.
OPERATIONAL_KEYS = (
    "tracker",
    "data.layout",
    "pseudo.diffusion.batch_size",
    *(f"mllm.{key}" for key in ("key_variable", "max_calls", "timeout", "retries", "concurrency")),
)

Fraction = Annotated[float, Field(gt=0, le=1)]


class ModelVariant(StrEnum):
    """The three models that a run compares."""

    ZERO_SHOT = "zero_shot"
    BASELINE = "baseline"
    SHIELDED = "shielded"


class MllmConfig(Settings):
    """The multimodal language model: a model of the endpoint at `base_url`, or else a hub name or a directory."""

    model: str | None = DEFAULT_MLLM
    base_url: str | None = None
    key_variable: str = Field("OPENAI_API_KEY", pattern=r"^[A-Z][A-Z0-9_]*$")  # a variable's name, never the key
    max_calls: NonNegativeInt | None = None  # null: 1,000 for an endpoint, and no limit for a local model
    max_tokens: PositiveInt | None = None  # null: 24 after a prefill, 8,192 for a reasoning endpoint, else 400
    temperature: NonNegativeFloat | None = DEFAULT_TEMPERATURE  # for an endpoint; a local model decodes greedily
    image_detail: Literal["low", "high", "auto"] = "high"
    timeout: PositiveFloat = 120
    retries: NonNegativeInt = 4
    concurrency: PositiveInt = 8

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.base_url is not None:
            url = urlsplit(self.base_url)
            if url.scheme not in ("http", "https") or not url.hostname:
                raise ValueError("base_url must start with http:// or https://")
            if "@" in url.netloc or url.query:  # it is written to the run directory
                raise ValueError(f"base_url must not hold a login or a query; put the key in ${self.key_variable}")
        return self


class ProbeConfig(Settings):
    """Spurious attribute probing (SAP)."""

    skip: bool = False  # train the baseline only
    questions: Literal["auto", "published"] = "auto"  # `auto` prefills a local MLLM and scores Q2 by likelihood
    images: PositiveInt = 4  # shots per class that the MLLM sees
    wordings: int = Field(2, ge=1, le=4)  # prompt templates per question and image
    attributes: PositiveInt = 10  # the maximum number of core attributes per class, and of non-core ones
    threshold: Literal["adaptive"] | float = "adaptive"
    minimum_weight: float | None = 0.1  # null: the threshold alone decides, as in the paper
    steady: bool = True  # scale each weight by its signed AUC over the shots
    regularisation: PositiveFloat = 10.0  # of the concept bottleneck


class DiffusionConfig(Settings):
    """Text-to-image generation of pseudo images."""

    model: str = DEFAULT_DIFFUSION_MODEL
    prompts: PositiveInt = 5  # per attribute
    candidates: PositiveInt = 30  # images generated per attribute, before filtering
    steps: PositiveInt | None = 30  # null: the model's default
    guidance: NonNegativeFloat | None = 7.5  # null: the model's default
    batch_size: PositiveInt | None = None  # null: 1 on a CPU, and 8 on an accelerator

    @model_validator(mode="before")
    @classmethod
    def _default_to_model_sampling(cls, values: Any) -> Any:
        """Default `steps` and `guidance` to null for every model but the default one, which their values are for."""
        model = values.get("model") if isinstance(values, dict) else None
        if model is None or str(model).partition("@")[0] == DEFAULT_DIFFUSION_MODEL:
            return values
        return {"steps": None, "guidance": None} | values


class PseudoConfig(Settings):
    """The construction of pseudo categories."""

    source: Literal["crops", "retrieval", "diffusion"] = "crops"  # `crops`: the backgrounds of the shots
    images: PositiveInt = 16  # retained per attribute
    gate: bool = True  # drop images that are more similar to a class than to their attribute
    minimum_images: PositiveInt = 2  # an attribute with fewer images is dropped
    object_model: str = "facebook/dinov2-with-registers-small"  # the foreground segmenter
    crop_shots: PositiveInt = 16  # the maximum number of shots per class to segment
    corpus: Path | None = None  # a directory of images, or a table with the columns path and caption
    retrieve_by: Literal["image", "caption"] = "image"
    diffusion: DiffusionConfig = DiffusionConfig()

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if (self.source == "retrieval") != (self.corpus is not None):
            raise ValueError("source=retrieval and corpus=PATH go together; give both or neither")
        if self.minimum_images > self.images:
            raise ValueError(f"minimum_images={self.minimum_images} must not exceed images={self.images}")
        return self


class TrainConfig(Settings):
    """The optimizer, the learning-rate schedule and the augmentation."""

    optimiser: Literal["sgd", "adam", "adamw"] = "adam"
    learning_rate: PositiveFloat = 0.002
    weight_decay: NonNegativeFloat = 0.0
    momentum: NonNegativeFloat = 0.9
    epsilon: PositiveFloat = 1e-8
    clip_norm: PositiveFloat | None = None

    batch_size: PositiveInt = 64  # the global batch, over all processes
    drop_last: bool = True
    epochs: PositiveInt | None = None  # null: as many as `max_steps` takes
    max_steps: PositiveInt | None = 50
    decay_every: Literal["step", "epoch"] = "step"
    warmup_epochs: NonNegativeInt = 0
    warmup_rate: PositiveFloat = 1e-5  # the constant learning rate during warm-up
    final_rate: NonNegativeFloat = 0.0  # the minimum learning rate of the cosine decay

    views: PositiveInt | None = 3  # cached views per shot, the uncropped image first; null: a new crop at each step
    crop_area: tuple[Fraction, Fraction] = (0.5, 1.0)
    flip: bool = True

    compile: bool = False  # run the steps with `torch.compile`

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.epochs is None and self.max_steps is None:
            raise ValueError("epochs and max_steps are both null; set one")
        if self.crop_area[0] > self.crop_area[1]:
            raise ValueError(f"crop_area must be [minimum, maximum]; got {list(self.crop_area)}")
        return self


def _check_shots(value: object) -> object:
    if value != "all" and not (str(value).isdecimal() and int(str(value)) > 0):
        raise ValueError("give a positive whole number, or all")
    return value


class ShieldConfig(Settings):
    """Spurious attribute shielding (SAS) and the neutral refit."""

    weight: NonNegativeFloat = 0.0  # lambda of the local loss
    share: Fraction = 1.0  # the fraction of classes, ranked by SCR, that receive the local loss
    refit: bool = True
    stand_down: bool = True  # skip scenes and textures, where the background is the class
    clean_pool: bool = True  # the paper's "+SAP", for methods that use attributes


class EvaluationConfig(Settings):
    """The evaluated images and the report."""

    split: Literal["test", "val"] = "test"
    images: PositiveInt | None = None  # the maximum number of images per class; null: all
    counter_threshold: float = 0.5
    saliency_classes: NonNegativeInt = 6  # this many classes, by descending SCR, get saliency maps


def _split_commas(value: object) -> object:
    if isinstance(value, str | int):
        return [name.strip() for name in str(value).split(",")]
    return [str(name) for name in value] if isinstance(value, list | tuple) else value


NameList = Annotated[tuple[str, ...], BeforeValidator(_split_commas)]


class SplitsConfig(Settings):
    """The directory names or table cells that denote each split, in addition to the usual names."""

    train: NameList = ()
    val: NameList = ()
    test: NameList = ()
    unused: NameList = ()

    @model_validator(mode="after")
    def _check_disjoint(self) -> Self:
        names = [name.casefold() for name in self.train + self.val + self.test + self.unused]
        if repeated_names := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"'{repeated_names[0]}' is listed twice; assign it to one split")
        return self


class DataConfig(Settings):
    """How a dataset is read. A null column is recognized by its name, and the column "none" is disabled."""

    path_column: str | None = None
    label_column: str | None = None
    name_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    subject_column: str | None = None
    image_directory: Path | None = None  # a table's paths are relative to it
    class_names: Path | None = None  # a file that maps class ids to the names in the prompts
    splits: SplitsConfig = SplitsConfig()
    layout: Literal["auto", "classes", "domains"] = "auto"  # what a directory's first level is, below any splits
    subset: str | None = None  # the configuration name of a hub dataset
    apply_to_targets: bool = False  # read the transfer targets with these settings too

    @property
    def has_table_settings(self) -> bool:
        """Whether any setting names a column or an image directory."""
        columns = [value for key, value in self if key.endswith("_column")]
        return bool(self.image_directory) or any(column not in (None, "none") for column in columns)


class RunConfig(Settings):
    """Every setting of a run. The field names are stored in config.yaml, so they never change."""

    seed: NonNegativeInt = 1
    shots: Annotated[PositiveInt | Literal["all"], BeforeValidator(_check_shots)] = 16
    backbone: str = "google/siglip-base-patch16-224"
    classifier: str | None = None  # a trained image classifier, which is the baseline instead of a method
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8"] = "auto"
    template: str | None = Field(None, pattern=r"\{\}")  # null: the benchmark's own, or "a photo of a {}."
    protocol: Literal["few_shot", "base_to_new", "transfer"] = "few_shot"
    targets: list[Path] = Field(default_factory=list)  # the other datasets of `transfer`
    method: str = "coop"
    options: dict[str, Any] = Field(default_factory=dict)  # validated by the method's `Options`
    schedule: Literal["short", "published"] = "short"
    train: TrainConfig = TrainConfig()
    data: DataConfig = DataConfig()
    attributes: Path | None = None
    mllm: MllmConfig = MllmConfig()
    probe: ProbeConfig = ProbeConfig()
    pseudo: PseudoConfig = PseudoConfig()
    shield: ShieldConfig = ShieldConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    tracker: str | None = None  # one of accelerate's, such as tensorboard or wandb

    @model_validator(mode="before")
    @classmethod
    def _select_classifier_method(cls, values: Any) -> Any:
        has_classifier = isinstance(values, dict) and values.get("classifier") is not None
        return {"method": CLASSIFIER_METHOD} | values if has_classifier else values

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if (self.protocol == "transfer") != bool(self.targets):
            raise ValueError("protocol=transfer and targets=[PATH, ...] go together; give both or neither")
        if self.precision == "int8" and self.train.compile:
            raise ValueError("train.compile=true cannot compile the onnxruntime model of precision=int8; remove one")
        if self.classifier is None and self.method == CLASSIFIER_METHOD:
            raise ValueError(f"method={CLASSIFIER_METHOD} requires classifier=NAME_OR_DIRECTORY")
        if self.classifier is not None and self.method != CLASSIFIER_METHOD:
            raise ValueError(f"classifier= is the baseline, so method={self.method} does not apply; remove one of them")
        if self.classifier is not None and self.protocol != "few_shot":
            raise ValueError(f"classifier= has fixed classes, so protocol must be few_shot, not {self.protocol}")
        return self

    def dump_result_affecting_fields(self) -> dict[str, Any]:
        """Return the settings that can change a result. The others may differ when a run is resumed."""
        return drop_operational_keys(self.model_dump(mode="json"))


def drop_operational_keys(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings without the keys that cannot change a result. `prefix` names the section of `values`."""
    selected_values = {}
    for key, value in values.items():
        section_prefix = f"{prefix}{key}."
        if any(operational_key.startswith(section_prefix) for operational_key in OPERATIONAL_KEYS):
            if section_values := drop_operational_keys(value, section_prefix):
                selected_values[key] = section_values
        elif prefix + key not in OPERATIONAL_KEYS:
            selected_values[key] = value
    return selected_values
