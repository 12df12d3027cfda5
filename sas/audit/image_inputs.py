"""Audit inputs from images: a dataset, or a finished run."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from sas.audit.arrays import validate_arrays
from sas.audit.config import AuditConfig
from sas.audit.dataset import TEST, TRAIN, VALIDATION, NotApplicableError
from sas.audit.inputs import AuditInputs, CueScorer, ImageAccessor
from sas.audit.prompts import PromptEmbeddings, embed_prompts
from sas.backbones.backbone import Backbone
from sas.backbones.image_classifier import ImageClassifier, load_classifier
from sas.backbones.loading import load_backbone
from sas.config import CLASSIFIER_METHOD, ModelVariant, RunConfig
from sas.data.attributes import Attributes
from sas.data.classes import LabelSpace
from sas.data.copies import get_copy_ids
from sas.data.dataset import Dataset, encode_groups, get_views
from sas.data.images import load_image
from sas.data.loading import ensure_train_test_split, load_dataset
from sas.data.protocols import build_task
from sas.data.summary import log_dataset_summary
from sas.errors import SasError
from sas.evaluation.classifier import Classifier
from sas.methods.building import build_method, selects_on_validation
from sas.probing.attribute_file import read_attributes
from sas.pseudo.segmentation import ForegroundSegmenter
from sas.report.summary import MODEL_TITLES
from sas.runs.directory import RunDirectory, get_recorded_data_config
from sas.runs.loading import load_model
from sas.runs.saved_model import SavedModel
from sas.utils.progress import logger


def load_dataset_inputs(dataset_path: Path, config: AuditConfig) -> AuditInputs:
    """Load a dataset, on which `config.classifier` or else an ERM head on the backbone's embeddings is audited."""
    dataset = ensure_train_test_split(load_dataset(dataset_path, config.data))
    log_dataset_summary(dataset)
    for warning in dataset.report.warnings:
        logger.warning(warning)
    backbone_name = config.backbone or RunConfig().backbone
    if config.classifier is not None:
        classifier = load_classifier(config.classifier)
        head = build_method(CLASSIFIER_METHOD, {}, classifier, dataset.classes)
        inputs = embed_inputs(dataset, classifier, config.attributes, config.masks, config.object_model)
        inputs = _attach_cue_scorer(inputs, dataset.classes, config.attributes, lambda: load_backbone(backbone_name))
        model = SavedModel(Classifier(head), dataset.classes)
        return _attach_model(inputs, dataset, model, f"the classifier {config.classifier}")
    return embed_inputs(dataset, load_backbone(backbone_name), config.attributes, config.masks, config.object_model)


def load_run_inputs(run_path: Path, config: AuditConfig) -> AuditInputs:
    """Load a finished run. Its shots are the training split, so that mitigations are comparable with its models."""
    run_directory = RunDirectory(run_path)
    results = run_directory.read_results()
    if results is None:
        raise SasError(f"The run in {run_path} has not finished. Run its command again, then audit it.")
    run_config = results.config
    dataset_path, _ = run_directory.read_stored_config()
    source_dataset = load_dataset(dataset_path, get_recorded_data_config(run_config))
    task = build_task(source_dataset, run_config, selects_on_validation(run_config.method))
    run_directory.check_matches_inputs(run_config, task.sample_records)
    # The whole validation split is usable unless the run evaluated on it or trained on a subset of the classes.
    use_full_validation = run_config.evaluation.split == "test" and run_config.protocol != "base_to_new"
    dataset = replace(
        task.dataset,
        classes=task.training.classes,
        train=task.training.shots,
        validation=task.dataset.validation if use_full_validation else task.training.validation,
        test=task.in_domain_split.samples,
        test_origin=task.in_domain_split.origin,
    )
    audited_model = load_model(run_path, config.model, config.backbone, classifier=config.classifier)
    backbone = audited_model.backbone
    attributes_path = config.attributes or run_directory.attributes_path
    object_model = config.object_model or run_config.pseudo.object_model
    inputs = embed_inputs(dataset, backbone, attributes_path, config.masks, object_model)
    if not inputs.dataset.has_attribute[inputs.splits != TRAIN].any():
        # With groups on the shots only, the audit would evaluate the models on their training images.
        inputs = replace(inputs, dataset=inputs.dataset.drop_attributes(), value_names=[])

    # In a run with a classifier, only the zero-shot model uses the backbone.
    frozen_models: dict[str, Any] = {"backbone": config.backbone, "classifier": config.classifier}
    frozen_models["classifier" if isinstance(backbone, ImageClassifier) else "backbone"] = backbone
    other_models = {
        variant: load_model(run_path, variant, **frozen_models) for variant in ModelVariant if variant != config.model
    }
    if isinstance(backbone, ImageClassifier):
        zero_shot_backbone = other_models[ModelVariant.ZERO_SHOT].backbone
        inputs = _attach_cue_scorer(inputs, dataset.classes, attributes_path, lambda: zero_shot_backbone)
    return replace(
        _attach_model(inputs, dataset, audited_model, f"the run's {MODEL_TITLES[config.model].lower()} model"),
        dataset_pairs=task.in_domain_split.dataset_pairs,
        other_predictions={
            f"The run: {MODEL_TITLES[variant]}": _predict_labels(model, dataset)
            for variant, model in other_models.items()
        },
    )


def _attach_cue_scorer(
    inputs: AuditInputs, classes: LabelSpace, attributes_path: Path | None, get_backbone: Callable[[], Backbone]
) -> AuditInputs:
    """Return a classifier's `inputs` with a vision-language backbone, which is loaded only if there are cues."""
    attributes = read_attributes(attributes_path, classes) if attributes_path else {}
    if not any(class_attributes.spurious for class_attributes in attributes.values()):
        return inputs
    backbone = get_backbone()

    def embed_images(images: np.ndarray) -> np.ndarray:
        resized_images = [backbone.preprocessing.resize(Image.fromarray(image)) for image in images]
        return _run_batched_inference(backbone, np.stack([np.asarray(image) for image in resized_images]))

    prompts = _embed_prompts(backbone, classes, attributes)
    return replace(inputs, cue_scorer=CueScorer(prompts=prompts, embed_images=embed_images))


def _embed_prompts(backbone: Backbone, classes: LabelSpace, attributes: Attributes) -> PromptEmbeddings:
    return embed_prompts(lambda texts: backbone.embed_texts(texts, truncate=True).cpu().numpy(), classes, attributes)


def _attach_model(inputs: AuditInputs, dataset: Dataset, model: SavedModel, title: str) -> AuditInputs:
    """Return `inputs` with `model` as the audited model."""
    assert inputs.images
    images = replace(inputs.images, classify=partial(_run_batched_inference, model.backbone, model=model))
    return replace(inputs, model_title=title, predictions=_predict_labels(model, dataset), images=images)


def _predict_labels(model: SavedModel, dataset: Dataset) -> np.ndarray:
    views = get_views(dataset.train + dataset.validation + dataset.test)
    return model.classifier.predict_logits(views, model.classes).argmax(1).numpy()


def embed_inputs(
    dataset: Dataset,
    backbone: Backbone,
    attributes_path: Path | None,
    mask_directory: Path | None = None,
    object_model: str | None = None,
) -> AuditInputs:
    """Embed the images and prompts of `dataset`.

    Args:
        dataset: Has a training split and a test split.
        backbone: Embeds images and texts.
        attributes_path: An attribute file for the text-guided methods, or None.
        mask_directory: Has a foreground mask at each image's relative path, with the suffix .png.
        object_model: The segmenter that predicts masks, which is loaded only if it is needed.
    """
    splits = {TRAIN: dataset.train, VALIDATION: dataset.validation, TEST: dataset.test}
    samples = dataset.train + dataset.validation + dataset.test
    attributes = read_attributes(attributes_path, dataset.classes) if attributes_path else {}
    sample_names = [dataset.get_relative_path(sample.path) for sample in samples]
    mask_paths = [(mask_directory / name).with_suffix(".png") for name in sample_names] if mask_directory else []
    if missing_paths := [path for path in mask_paths if not path.is_file()]:
        raise SasError(
            f"{len(missing_paths)} images have no mask, such as {missing_paths[0]}. Add the masks, or omit masks=."
        )
    backbone.check_images([sample.path for sample in samples])
    copy_ids = get_copy_ids([[sample.path for sample in split] for split in splits.values()])
    value_names, value_indices = encode_groups(samples)
    (embedded,), _, _ = validate_arrays(
        {
            "embeddings": backbone.embed_images(get_views(samples)).cpu().numpy(),
            "labels": [sample.label for sample in samples],
            "groups": value_indices,
        }
    )
    has_text_tower = not isinstance(backbone, ImageClassifier)
    prompts = _embed_prompts(backbone, dataset.classes, attributes) if has_text_tower else None
    preprocessing = backbone.preprocessing

    def load_images(indices: np.ndarray) -> np.ndarray:
        views = [samples[index].view for index in indices]
        return preprocessing.stack_images(preprocessing.load_resized_images(views)).numpy()

    def load_foreground_masks(indices: np.ndarray) -> np.ndarray:
        return np.stack([np.asarray(preprocessing.resize(_load_mask(mask_paths[index]))) for index in indices]) > 127

    @cache
    def load_segmenter() -> ForegroundSegmenter:
        return ForegroundSegmenter(object_model or RunConfig().pseudo.object_model, backbone.hardware)

    def predict_foreground_masks(indices: np.ndarray) -> np.ndarray:
        masks: list[np.ndarray] = []
        for batch in batched(map(Image.fromarray, load_images(indices)), backbone.batch_size, strict=False):
            try:
                masks += load_segmenter().predict_masks(batch)
            except SasError as error:  # the rest of the audit does not need this model
                raise NotApplicableError(
                    f"The background swap requires masks=DIRECTORY or a working object_model=. {error}"
                ) from error
        return np.stack(masks)

    return AuditInputs(
        name=dataset.name,
        dataset=embedded,
        splits=np.repeat(list(splits), [len(split) for split in splits.values()]),
        class_names=_get_unique_names(dataset.classes),
        value_names=value_names,
        sample_names=sample_names,
        model_title=f"a plain linear head on {backbone.name.split('@')[0]}",
        prompts=prompts,
        images=ImageAccessor(
            load=load_images,
            embed=partial(_run_batched_inference, backbone),
            load_foreground_masks=load_foreground_masks if mask_directory else None,
            predict_foreground_masks=predict_foreground_masks,
        ),
        test_origin=dataset.test_origin,
        copy_ids=[copy_id for split_ids in copy_ids for copy_id in split_ids],
        subjects=[sample.subject for sample in samples],
    )


def _load_mask(path: Path) -> Image.Image:
    """Load a mask with foreground 255 and background 0, whether the file's maximum is 1 or 255."""
    values = np.asarray(load_image(path).convert("L"))
    return Image.fromarray(np.uint8(255) * (values > values.max() / 2))


def _get_unique_names(classes: LabelSpace) -> list[str]:
    """Return the class names, with the class id appended to duplicates."""
    names = classes.names
    return [info.name if names.count(info.name) == 1 else f"{info.name} ({info.id})" for info in classes]


@torch.no_grad()
def _run_batched_inference(backbone: Backbone, images: np.ndarray, model: SavedModel | None = None) -> np.ndarray:
    """Compute the logits of `model` for uint8 `images`, or the backbone's embeddings if `model` is None."""
    outputs = []
    for batch in torch.tensor(images).split(backbone.batch_size):
        pixels = backbone.preprocessing.normalize_images(batch, backbone.device)
        outputs.append(backbone.encode_images(pixels) if model is None else model(pixels))
    return torch.cat(outputs).cpu().numpy()
