"""The runs behind docs/results/shield.md: the pipeline's stages, with one of their outputs optionally replaced."""

import json
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from sklearn.metrics import roc_auc_score
from torch.nn.functional import normalize

from sas.backbones.loading import load_backbone
from sas.code_version import hash_code
from sas.data.attributes import Attribute, Attributes
from sas.data.dataset import get_views
from sas.data.images import View
from sas.data.listing import list_images
from sas.data.loading import load_dataset
from sas.pipeline.context import RunContext, prepare_run
from sas.pipeline.evaluate import run_evaluate_stage
from sas.pipeline.probe import run_probe_stage
from sas.pipeline.pseudo import run_pseudo_stage
from sas.pipeline.recipes import load_config_overrides
from sas.pipeline.train import build_refit_data, run_train_stage
from sas.probing.concept_bottleneck import find_spurious_attributes
from sas.probing.extraction import AttributeExtractor
from sas.pseudo.backgrounds import BackgroundExtractor
from sas.pseudo.types import PseudoCategories, PseudoImage
from sas.settings import merge_dicts
from sas.shielding.refit import INVARIANCE_AND_MARGIN, solve_ridge_regression
from sas.utils.files import hash_json, write_json

MIN_CORRECT_ATTRIBUTE_AUC = 0.8

# One run's metrics by model variant, and the keys `refit`, `flagged_attributes` and `is_attribute_correct`.
Measurement = dict[str, Any]

load_cached_backbone = cache(load_backbone)
load_cached_dataset = cache(load_dataset)


@dataclass(frozen=True, kw_only=True)
class Ablation:
    """Replacements for the outputs of stages. `name` is part of the cache key."""

    name: str = ""
    replace_attributes: Callable[[RunContext, Attributes], Attributes] | None = None
    replace_pseudo_categories: Callable[[RunContext, PseudoCategories], PseudoCategories] | None = None
    # If set, the invariance-and-margin refit is fitted on the selected images, without cross-validation.
    select_refit_images: Callable[[PseudoCategories], PseudoCategories] | None = None


def sample_random_attributes(context: RunContext, attributes: Attributes) -> Attributes:
    """Replace each spurious attribute with a random ImageNet class name of the same weight."""
    from open_clip import IMAGENET_CLASSNAMES

    rng = random.Random(context.config.seed)
    random_attributes = {}
    for class_id, class_attributes in attributes.items():
        weights = [attribute.weight for attribute in class_attributes.spurious]
        spurious = tuple(Attribute(rng.choice(IMAGENET_CLASSNAMES), weight) for weight in weights)
        random_attributes[class_id] = replace(class_attributes, spurious=spurious)
    return random_attributes


def build_random_image_ablation(corpus_directory: Path) -> Ablation:
    """Return an ablation that replaces each pseudo image with a random corpus image, whatever its attribute."""

    def sample_random_images(context: RunContext, categories: PseudoCategories) -> PseudoCategories:
        paths = random.Random(context.config.seed).sample(
            list(list_images(corpus_directory)), len(categories.backgrounds)
        )
        replacements = {
            image: PseudoImage(View(path), {}) for image, path in zip(categories.backgrounds, paths, strict=True)
        }
        images = {text: [replacements[image] for image in originals] for text, originals in categories.images.items()}
        extractor = BackgroundExtractor(context.task.training.shots, context.backbone, context.config.pseudo)
        swaps = extractor.composite_swaps([(swap.shot, replacements[swap.background]) for swap in categories.swaps])
        return replace(categories, images=images, swaps=swaps)

    return Ablation(name="random images", replace_pseudo_categories=sample_random_images)


NO_ABLATION = Ablation()
SHOTS_ONLY = Ablation(name="shots only", select_refit_images=lambda _: PseudoCategories({}, {}, {}))
NO_SWAPS = Ablation(name="no swaps", select_refit_images=lambda categories: replace(categories, swaps=()))
RANDOM_ATTRIBUTES = Ablation(name="random attributes", replace_attributes=sample_random_attributes)


@dataclass(frozen=True)
class ExperimentRunner:
    """Measures runs over `seeds`, and caches each measurement in `output_directory`."""

    output_directory: Path
    seeds: Sequence[int]
    common_overrides: Mapping[str, Any]

    def measure_seeds(
        self,
        data_path: Path,
        overrides: Mapping[str, Any],
        ablation: Ablation = NO_ABLATION,
        share_candidates: bool = False,
    ) -> list[Measurement]:
        """Return one measurement per seed.

        Args:
            data_path: The dataset.
            overrides: Run settings, applied over `common_overrides`.
            ablation: The stage outputs to replace.
            share_candidates: Whether the MLLM sees only the first seed's shots. Weights are still computed per seed.
        """
        measurements = []
        for seed in self.seeds:
            context = self._prepare_run(data_path, overrides, seed)
            key = hash_json(
                str(data_path),
                context.config.dump_result_affecting_fields(),
                hash_code("sas.pipeline.run"),
                ablation.name,
                share_candidates and self.seeds[0],
            )
            cache_path = self.output_directory / f"{key[:16]}.json"
            if not cache_path.is_file():
                if share_candidates:
                    first_context = self._prepare_run(data_path, overrides, self.seeds[0])
                    attributes = probe_with_shared_candidates(context, first_context)
                else:
                    attributes = run_probe_stage(context)
                write_json(cache_path, measure_run(context, attributes, ablation))
            measurements.append(json.loads(cache_path.read_bytes()))
        return measurements

    def _prepare_run(self, data_path: Path, overrides: Mapping[str, Any], seed: int) -> RunContext:
        run_overrides = load_config_overrides(None, merge_dicts(self.common_overrides, {**overrides, "seed": seed}))
        run_path = self.output_directory / "unused"  # stage functions write nothing
        return prepare_run(load_cached_dataset(data_path), run_path, run_overrides, load_cached_backbone)


def probe_with_shared_candidates(context: RunContext, source_context: RunContext) -> Attributes:
    """Extract candidate attributes from the shots of `source_context`, and weight them on the shots of `context`."""
    training = context.task.training
    probe_config = context.config.probe
    source_shots = source_context.task.training.shots
    extractor = AttributeExtractor(source_context.mllm_client, training.classes, source_shots, probe_config)
    candidates = extractor.extract_attributes()
    return find_spurious_attributes(candidates, training.classes, training.shots, context.backbone, probe_config)


def measure_run(context: RunContext, attributes: Attributes, ablation: Ablation) -> Measurement:
    """Run the stages after probing, with the replacements of `ablation`."""
    if ablation.replace_attributes:
        attributes = ablation.replace_attributes(context, attributes)
    pseudo_categories = run_pseudo_stage(context, attributes)
    if ablation.replace_pseudo_categories:
        pseudo_categories = ablation.replace_pseudo_categories(context, pseudo_categories)
    models = run_train_stage(context, attributes, pseudo_categories)
    if ablation.select_refit_images:
        refit_data = build_refit_data(context, models.baseline, ablation.select_refit_images(pseudo_categories))
        models = replace(models, refit=solve_ridge_regression(refit_data, INVARIANCE_AND_MARGIN))
    in_domain_evaluation = next(iter(run_evaluate_stage(context, attributes, models).values()))
    flagged_attributes = [class_attributes.spurious_texts for class_attributes in attributes.values()]
    return {
        **in_domain_evaluation.metrics,
        "refit": models.refit and ("margin" if models.refit.margin else "invariance"),
        "flagged_attributes": flagged_attributes,
        "is_attribute_correct": [
            check_attributes(context, label, texts) for label, texts in enumerate(flagged_attributes)
        ],
    }


def check_attributes(context: RunContext, label: int, attribute_texts: Sequence[str]) -> list[bool]:
    """Return whether each attribute separates the class's test images of its majority group from the others."""
    group_counts = Counter(sample.group for sample in context.task.full_train_samples if sample.label == label)
    majority_group = group_counts.most_common(1)[0][0]
    if majority_group is None or not attribute_texts:
        return []
    samples = [sample for sample in context.task.in_domain_split.samples if sample.label == label]
    image_features = normalize(context.backbone.embed_images(get_views(samples)))
    similarities = context.backbone.embed_attributes(attribute_texts) @ image_features.T
    majority_mask = [sample.group == majority_group for sample in samples]
    return [bool(roc_auc_score(majority_mask, scores.cpu()) >= MIN_CORRECT_ATTRIBUTE_AUC) for scores in similarities]
