"""Verification of results that were written before `results.json` recorded its `dependencies`.

Their fingerprint hashes the source files of that release. `format1.json` holds those hashes.
"""

import inspect
import json
import math
from collections import Counter
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from sas.code_version import ALGORITHM_VERSION, find_modified_modules
from sas.config import ModelVariant, drop_operational_keys
from sas.data.attributes import Attributes
from sas.data.classes import LabelSpace
from sas.data.dataset import Sample
from sas.data.protocols import Task
from sas.methods.building import get_method_modules
from sas.methods.method import Method
from sas.methods.registry import get_method_class
from sas.mllm.revision import RESCORED_SUFFIX
from sas.pipeline.context import RunContext
from sas.pipeline.dependencies import (
    PIPELINE_MODULE,
    collect_probe_dependencies,
    get_pseudo_model_revisions,
    read_training_attributes,
)
from sas.probing.attribute_file import ATTRIBUTE_ROLES, dump_attributes
from sas.probing.concept_bottleneck import fill_missing_weights
from sas.runs.results import RunResults
from sas.utils.files import hash_file, hash_json

RELEASE_HASHES_PATH = Path(__file__).with_suffix(".json")


def is_format1_result_current(context: RunContext, results: RunResults) -> bool:
    """Return whether the inputs still have the fingerprint in `results`, and what it omits is unchanged too."""
    method_modules = get_method_modules(context.config.method)
    # The fingerprint covers the files that define a user's method, but not the modules that they import.
    modified_modules = find_modified_modules([PIPELINE_MODULE, *method_modules])
    has_unhashed_code = any(name.startswith("sas.") or name not in method_modules for name in modified_modules)
    if ALGORITHM_VERSION != 1 or has_unhashed_code or not _has_same_classes_and_groups(results, context.task):
        return False
    if collect_probe_dependencies(context).get("mllm", "").endswith(RESCORED_SUFFIX):
        return False
    if context.task.has_unnamed_classes and results.shield.refit_classes:  # its refit used zero-shot logits
        return False
    return results.fingerprint == _compute_format1_fingerprint(context, results)


def _compute_format1_fingerprint(context: RunContext, results: RunResults) -> str:
    """Hash the current inputs with the settings and the precision of `results`, as the first release did."""
    config = context.config
    backbone = context.backbone
    release = json.loads(RELEASE_HASHES_PATH.read_bytes())
    method_file_hashes = [
        release["method_files"].get(base.__module__) or hash_file(Path(inspect.getfile(base)))
        for base in get_method_class(config.method).__mro__
        if issubclass(base, Method)
    ]
    method_hash = hash_json([*method_file_hashes, *release["shared_files"]], release["training_packages"])
    backbone_hash = hash_json(*backbone.identity, results.backbone.precision)
    source_versions = list(get_pseudo_model_revisions(config).values())
    if config.pseudo.corpus:
        captions = context.corpus_captions
        rows = [(path.name, caption, path.is_file() and path.stat().st_size) for path, caption in captions.items()]
        source_versions.append(hash_json(rows))
    return hash_json(
        drop_operational_keys(results.config.model_dump(mode="json", exclude_unset=True)),
        (method_hash, release["evaluation_packages"]),
        dump_attributes(_load_attributes(context)),
        context.task.sample_records,
        (backbone_hash, source_versions),
    )


def _has_same_classes_and_groups(results: RunResults, task: Task) -> bool:
    """Compare prompts and group sizes. The group of each image was not recorded."""
    if results.classes != {class_info.id: class_info.prompt for class_info in task.training.classes}:
        return False
    metrics = results.models[ModelVariant.BASELINE]
    for split, split_metrics in zip(task.splits.values(), metrics.splits.values() or [metrics], strict=True):
        recorded_sizes = {(group.class_id, group.group): group.count for group in split_metrics.groups}
        if recorded_sizes != _count_groups(split.samples, split.classes):
            return False
    if metrics.train_weighted is None:
        return True
    train_sizes = _count_groups(task.full_train_samples, task.training.classes)
    weighted_sum = sum(train_sizes[group.class_id, group.group] * (group.accuracy or 0.0) for group in metrics.groups)
    return bool(train_sizes) and math.isclose(weighted_sum / train_sizes.total(), metrics.train_weighted)


def _count_groups(samples: Sequence[Sample], classes: LabelSpace) -> Counter[tuple[str, str]]:
    return Counter((classes[sample.label].id, sample.group) for sample in samples if sample.group is not None)


def _load_attributes(context: RunContext) -> Attributes:
    """Return the attributes that the run would use now, with a weight for each, without probing."""
    task = context.task
    supplied_path = context.config.attributes
    attributes = read_training_attributes(context.directory.attributes_path, task)
    if supplied_path and supplied_path.is_file() and not context.directory.has_edited_attributes():
        supplied_attributes = read_training_attributes(supplied_path, task)
        # The stored copy is preferred, because weights computed on this host could differ in the last digit.
        if not _is_weighted_copy(attributes, supplied_attributes):
            attributes = supplied_attributes
    training = task.training
    return fill_missing_weights(attributes, training.classes, training.shots, context.backbone, context.config.probe)


def _is_weighted_copy(copy: Attributes, original: Attributes) -> bool:
    """Return whether `copy` equals `original`, except for the weights that `original` lacks."""
    for class_id, role in product(original, ATTRIBUTE_ROLES):
        original_attributes = getattr(original[class_id], role)
        copied_attributes = getattr(copy[class_id], role)
        if len(original_attributes) != len(copied_attributes):
            return False
        for attribute, copied in zip(original_attributes, copied_attributes, strict=True):
            if attribute.text != copied.text or attribute.weight not in (None, copied.weight):
                return False
    return True
