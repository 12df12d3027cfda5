"""The purity filter: selection of pseudo images by their similarity to the attribute and to the classes."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.nn.functional import normalize

from sas.backbones.backbone import Backbone, precompute_embeddings
from sas.config import PseudoConfig
from sas.data.classes import LabelSpace
from sas.distributed import SINGLE_PROCESS, DistributedContext
from sas.pseudo.types import PseudoImage, PseudoImages, PseudoImageSource


def filter_pseudo_images(
    source: PseudoImageSource,
    attributes: Sequence[str],
    classes: LabelSpace,
    backbone: Backbone,
    config: PseudoConfig,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> PseudoImages:
    """Select the `config.images` candidates that are most similar to each attribute.

    With `config.gate`, a candidate must also be more similar to its attribute than to every class, because an image
    that contains an object of a class would train the opposite shortcut.

    Args:
        source: The source of the candidates.
        attributes: The texts of the spurious attributes.
        classes: The classes that the gate compares with.
        backbone: The model that computes the similarities.
        config: The number of images and the gate.
        distributed: The processes that share the embedding of the candidates.

    Returns:
        The images of each attribute by descending similarity, or none if fewer than `config.minimum_images` pass.
    """
    candidates = source.collect_candidates(attributes)
    # `BackgroundSource` returns the same list for every attribute, so lists are indexed once, by identity.
    candidate_lists = {id(images): images for images in candidates.values()}
    views = list(dict.fromkeys(image.view for images in candidate_lists.values() for image in images))
    indices_by_view = {view: index for index, view in enumerate(views)}
    indices_by_list = {
        list_id: torch.tensor([indices_by_view[image.view] for image in images], dtype=torch.long)
        for list_id, images in candidate_lists.items()
    }
    image_features = normalize(precompute_embeddings(backbone, views, distributed, "Embedding pseudo images"))
    max_class_similarities = (image_features @ normalize(backbone.embed_texts(classes.prompts)).T).amax(dim=1).cpu()

    selected_images: PseudoImages = {}
    for attribute, attribute_feature in zip(attributes, backbone.embed_attributes(attributes), strict=True):
        images = candidates[attribute]
        view_indices = indices_by_list[id(images)]
        similarities = (image_features @ attribute_feature).cpu()[view_indices]
        ranking = similarities.argsort(descending=True, stable=True)
        if config.gate:
            pass_mask = similarities > max_class_similarities[view_indices]
            ranking = ranking[pass_mask[ranking]]
        selected_indices = ranking[: config.images].tolist() if len(ranking) >= config.minimum_images else []
        selected_images[attribute] = [
            _attach_similarity(images[index], similarities[index].item()) for index in selected_indices
        ]
    return selected_images


def _attach_similarity(image: PseudoImage, similarity: float) -> PseudoImage:
    return replace(image, origin=image.origin | {"similarity": round(similarity, 4)})
