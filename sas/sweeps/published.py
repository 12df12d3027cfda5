"""Published accuracies, which are returned only for runs in the published setting."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sas.config import RunConfig
from sas.methods.building import fill_default_options
from sas.pipeline.recipes import resolve_config
from sas.runs.results import RunResults
from sas.settings import ConfigValues, merge_dicts, read_yaml
from sas.sweeps.table import AVERAGE_DATASET, PublishedPair, get_metric_title

PUBLISHED_PATH = Path(__file__).parents[1] / "third_party" / "published.yaml"
PUBLISHED_BACKBONES = (
    "openai/clip-vit-base-patch16",
    "open_clip:ViT-B-16/openai",
    "open_clip:ViT-B-16-quickgelu/openai",
)
# The datasets that a published average covers.
AVERAGED_DATASETS = frozenset(
    {"ImageNet", "Caltech101", "OxfordPets", "StanfordCars", "OxfordFlowers", "Food101", "FGVCAircraft", "SUN397"}
    | {"DescribableTextures", "EuroSAT", "UCF101"}
)
SHIELD_NAMES_BY_FRACTION = {1.0: "sas", 0.1: "selective"}  # by `shield.share`


class PublishedResults:
    """One table of published.yaml, which is nested by method, dataset and metric title. None gives an empty table."""

    def __init__(self, table_name: str | None) -> None:
        table = read_yaml(PUBLISHED_PATH).get(table_name, {}) if table_name else {}
        self._accuracies: dict[str, Any] = table.get("figures", {})
        self._method_settings: dict[str, ConfigValues] = table.get("method_settings", {})

    def get_accuracy(self, runs: Sequence[RunResults], metric: str, dataset_name: str | None = None) -> PublishedPair:
        """Return the published accuracies, without and with SAS, that are comparable with `runs`.

        Args:
            runs: The runs of one method.
            metric: A metric key.
            dataset_name: The dataset in published.yaml. None selects that of `runs`.
        """
        if not runs:
            return PublishedPair()
        config = runs[0].config
        accuracies = self._accuracies.get(config.method, {}).get(dataset_name or runs[0].dataset, {})
        accuracy = accuracies.get(get_metric_title(metric))
        recipe_overrides = self._method_settings.get(config.method, {})
        if accuracy is None or not all(is_published_setting(run, recipe_overrides) for run in runs):
            return PublishedPair()
        if not isinstance(accuracy, dict):
            return PublishedPair(float(accuracy))
        shielded_accuracy = accuracy.get(_get_shield_name(config))
        return PublishedPair(float(accuracy["baseline"]), shielded_accuracy and float(shielded_accuracy))

    def get_average_accuracy(self, runs: Sequence[RunResults], metric: str) -> PublishedPair:
        """Return the published average if `runs` cover exactly its datasets."""
        if {run.dataset for run in runs} != AVERAGED_DATASETS:
            return PublishedPair()
        return self.get_accuracy(runs, metric, AVERAGE_DATASET)


def is_published_setting(run: RunResults, recipe_overrides: ConfigValues | None = None) -> bool:
    """Return whether the run used CLIP ViT-B/16, 16 shots, complete datasets and the method's published recipe.

    `recipe_overrides` are the settings in which a published table departs from that recipe.
    """
    config = run.config
    overrides = {"schedule": "published", **config.model_dump(mode="json", include={"method", "protocol", "targets"})}
    overrides = merge_dicts(overrides, recipe_overrides or {})
    expected = fill_default_options(resolve_config(overrides, run.dataset)).dump_result_affecting_fields()
    actual = config.dump_result_affecting_fields()
    return (
        config.backbone.partition("@")[0] in PUBLISHED_BACKBONES
        and run.published_data
        and all(actual[key] == expected[key] for key in ("train", "options", "shots", "template"))
        and (config.evaluation.split, config.evaluation.images) == ("test", None)
    )


def _get_shield_name(config: RunConfig) -> str | None:
    """Return the shield's key in published.yaml, or None if the run does not use the paper's pipeline."""
    uses_published_pipeline = (
        config.mllm.base_url
        and config.probe.threshold == "adaptive"
        and config.probe.minimum_weight is None
        and not config.probe.steady
        and config.pseudo.source == "diffusion"
        and config.shield.weight
        and not config.shield.refit
    )
    return SHIELD_NAMES_BY_FRACTION.get(config.shield.share) if uses_published_pipeline else None
