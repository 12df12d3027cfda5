"""Stage 2: the pseudo images of each spurious attribute, and the background swaps."""

from dataclasses import replace

from sas.data.attributes import Attributes
from sas.evaluation.estimates import CONFLICTING
from sas.pipeline.context import RunContext
from sas.pipeline.intervention import MIN_RELIANCE, find_skipped_scene_labels, relies_on_backgrounds
from sas.pseudo.backgrounds import BackgroundExtractor, BackgroundSource, assign_swap_backgrounds
from sas.pseudo.diffusion import DiffusionSource
from sas.pseudo.filtering import filter_pseudo_images
from sas.pseudo.paired_swaps import composite_paired_swaps
from sas.pseudo.retrieval import RetrievalSource
from sas.pseudo.types import PseudoCategories, PseudoImageSource
from sas.shielding.local_loss import select_classes

# Why a class with spurious attributes, or any class of a user's classifier, is not shielded.
REASON_DISABLED = "the local loss and the refit are both disabled"
REASON_NOT_SELECTED = "selective optimization chose classes with a higher SCR"
REASON_NO_RELIANCE = (
    "swapping the backgrounds of the shots does not lower the classifier's accuracy by significantly more than "
    f"{100 * MIN_RELIANCE:g} points"
)
REASON_TOO_FEW_IMAGES = (
    "too few pseudo images show the attributes without a class (try pseudo.source=retrieval or diffusion)"
)
REASON_NO_FOREGROUND = (
    "the images have no separable foreground, as in scenes and textures, where the background is the class "
    "(shield.stand_down=false shields them anyway)"
)


def run_pseudo_stage(context: RunContext, attributes: Attributes) -> PseudoCategories:
    """Build the pseudo categories of the spurious `attributes`, and the swaps if the refit is enabled."""
    config = context.config
    extractor = BackgroundExtractor(context.task.training.shots, context.backbone, config.pseudo, context.distributed)
    pseudo_categories = _build_pseudo_categories(context, attributes, extractor)
    if context.classifier:
        return _attach_classifier_swaps(context, pseudo_categories, extractor)
    return pseudo_categories


def _build_pseudo_categories(
    context: RunContext, attributes: Attributes, extractor: BackgroundExtractor
) -> PseudoCategories:
    config = context.config
    classes = context.task.training.classes
    flagged_classes = {label: attributes[info.id] for label, info in enumerate(classes) if attributes[info.id].spurious}
    skip_reasons: dict[int, str] = {}
    scene_labels: set[int] = set()
    if not config.shield.weight and not config.shield.refit:
        skip_reasons = dict.fromkeys(flagged_classes, REASON_DISABLED)
    elif flagged_classes and config.shield.stand_down:
        scene_labels = find_skipped_scene_labels(context, extractor)
        skip_reasons = {label: REASON_NO_FOREGROUND for label in flagged_classes if label in scene_labels}
    elif config.pseudo.source == "diffusion" and not config.shield.refit and not config.pseudo.gate:
        # Skip diffusion sampling for classes outside the top `shield.share` by SCR: they receive no local loss.
        scr_by_label = {label: class_attributes.scr for label, class_attributes in flagged_classes.items()}
        selected_labels = select_classes(scr_by_label, len(classes), config.shield.share)
        skip_reasons = {label: REASON_NOT_SELECTED for label in flagged_classes if label not in selected_labels}

    requested_texts = {
        label: class_attributes.spurious_texts
        for label, class_attributes in flagged_classes.items()
        if label not in skip_reasons
    }
    unique_texts = list(dict.fromkeys(text for texts in requested_texts.values() for text in texts))
    if not unique_texts:
        return PseudoCategories({}, {}, skip_reasons)
    backgrounds = BackgroundSource(extractor, extractor.get_shots_excluding(scene_labels), context.task.dataset.root)
    source = backgrounds if config.pseudo.source == "crops" else _build_external_source(context)
    images = filter_pseudo_images(source, unique_texts, classes, context.backbone, config.pseudo, context.distributed)

    texts_by_label = {}
    for label, texts in requested_texts.items():
        if texts_with_images := [text for text in texts if images[text]]:
            texts_by_label[label] = texts_with_images
        else:
            skip_reasons[label] = REASON_TOO_FEW_IMAGES
    if context.classifier or not (config.shield.refit and texts_by_label):
        return PseudoCategories(images, texts_by_label, skip_reasons)
    swaps = extractor.composite_swaps(assign_swap_backgrounds(backgrounds.shots, images, texts_by_label))
    return PseudoCategories(images, texts_by_label, skip_reasons, swaps)


def _attach_classifier_swaps(
    context: RunContext, pseudo_categories: PseudoCategories, extractor: BackgroundExtractor
) -> PseudoCategories:
    """Add a swap of every shot if the user's classifier relies on backgrounds, whether or not the probe named a cue."""
    labels = range(len(context.task.training.classes))
    if not context.config.shield.refit:
        return PseudoCategories(pseudo_categories.images, {}, dict.fromkeys(labels, REASON_DISABLED))
    scene_labels = find_skipped_scene_labels(context, extractor)
    if len(labels) - len(scene_labels) < 2:
        return PseudoCategories(pseudo_categories.images, {}, dict.fromkeys(labels, REASON_NO_FOREGROUND))
    shots = extractor.get_shots_excluding(scene_labels)
    paired_swaps = composite_paired_swaps(
        BackgroundSource(extractor, shots, context.task.dataset.root), shots, context.config.seed
    )
    skip_reasons = dict.fromkeys(scene_labels, REASON_NO_FOREGROUND)
    if not relies_on_backgrounds(context, paired_swaps):
        return PseudoCategories(pseudo_categories.images, {}, dict.fromkeys(labels, REASON_NO_RELIANCE) | skip_reasons)
    return replace(pseudo_categories, reasons=skip_reasons, swaps=paired_swaps.swaps[CONFLICTING])


def _build_external_source(context: RunContext) -> PseudoImageSource:
    config = context.config
    if config.pseudo.source == "diffusion":
        hardware = context.backbone.hardware
        return DiffusionSource(config.pseudo.diffusion, context.mllm_client, hardware, config.seed, context.distributed)
    dataset = context.task.dataset
    held_out_paths = [sample.path for sample in dataset.test + dataset.validation if sample.path.is_file()]
    excluded_paths = list(dict.fromkeys(context.task.test_paths + held_out_paths))
    return RetrievalSource(
        context.backbone, config.pseudo, context.corpus_captions, excluded_paths, context.distributed
    )
