"""`sas embed`: the frozen image features of a whole dataset, as an `.npz` file."""

from io import BytesIO
from pathlib import Path

import numpy as np

from sas.backbones.backbone import Backbone, precompute_embeddings
from sas.backbones.hardware import select_hardware
from sas.backbones.image_classifier import ImageClassifier, load_classifier
from sas.backbones.loading import load_backbone
from sas.config import CLASSIFIER_METHOD, RunConfig
from sas.data.copies import get_copy_ids
from sas.data.dataset import Dataset, encode_groups, get_views
from sas.data.loading import load_dataset
from sas.data.summary import log_dataset_summary
from sas.distributed import SINGLE_PROCESS, DistributedContext, init_distributed
from sas.errors import SasError
from sas.evaluation.classifier import Classifier
from sas.methods.building import build_method
from sas.utils.files import write_atomically
from sas.utils.progress import logger


def embed_dataset(
    dataset: Dataset, backbone: Backbone, distributed: DistributedContext = SINGLE_PROCESS
) -> dict[str, np.ndarray]:
    """Embed every image of `dataset` with `backbone`, sharing the work among the processes of `distributed`.

    Returns:
        The arrays of the `.npz` file, in input order. `embeddings` has shape (sample_count, dimension) and is not
        normalized. `groups` indexes `group_names`, with -1 for an unknown group. A classifier adds `predictions`.
    """
    samples_with_split = [(sample, split) for split, samples in dataset.splits.items() for sample in samples]
    samples_with_split.sort(key=lambda pair: pair[0].row_index)
    samples = [sample for sample, _ in samples_with_split]
    paths = [sample.path for sample in samples]
    head = None
    if isinstance(backbone, ImageClassifier):
        head = Classifier(build_method(CLASSIFIER_METHOD, {}, backbone, dataset.classes))
    backbone.check_images(paths)
    arrays = {
        "embeddings": precompute_embeddings(backbone, get_views(samples), distributed).cpu().numpy(),
        "labels": np.array([sample.label for sample in samples]),
        "splits": np.array([split for _, split in samples_with_split]),
        "paths": np.array([dataset.get_relative_path(path) for path in paths]),
        "class_names": np.array(dataset.classes.names),
    }
    if head:
        arrays["predictions"] = head.predict_logits(get_views(samples), dataset.classes).argmax(dim=1).numpy()
    group_names, group_indices = encode_groups(samples)
    if group_names:
        arrays |= {"groups": np.array(group_indices), "group_names": np.array(group_names)}
    if any(sample.subject for sample in samples):
        arrays["subjects"] = np.array([sample.subject or "" for sample in samples])
    (copy_ids,) = get_copy_ids([paths])
    if len(set(copy_ids)) < len(copy_ids):
        arrays["copy_ids"] = np.array(copy_ids)
    return arrays


def write_embeddings(data_path: Path, output_path: Path, config: RunConfig) -> int:
    """Embed the dataset at `data_path` with `config.classifier` or else `config.backbone`, and write the arrays.

    Returns:
        The number of samples that this process wrote, which is 0 except on the main process.
    """
    if output_path.suffix != ".npz" or output_path.is_dir():
        raise SasError(f"--out must name an .npz file; got {output_path}.")
    dataset = load_dataset(data_path, config.data)
    log_dataset_summary(dataset)
    for warning in dataset.report.warnings:
        logger.warning(warning)
    distributed, device = init_distributed()
    backbone: Backbone
    if config.classifier is None:
        backbone = load_backbone(config.backbone, select_hardware(config.precision, device))
    else:
        backbone = load_classifier(config.classifier, device)
    arrays = embed_dataset(dataset, backbone, distributed)
    if not distributed.is_main_process:
        return 0
    buffer = BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    write_atomically(output_path, buffer.getvalue())
    return len(arrays["labels"])
