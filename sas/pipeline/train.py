"""Stage 3: the baseline and the shielded model."""

from dataclasses import dataclass, replace

from torch import Tensor

from sas.backbones.backbone import hash_tensor, precompute_embeddings
from sas.config import ModelVariant
from sas.data.attributes import Attributes
from sas.data.classes import LabelSpace
from sas.data.dataset import Sample, get_views
from sas.data.images import View
from sas.evaluation.classifier import Classifier, score_views
from sas.methods.building import build_method
from sas.methods.registry import get_method_class
from sas.pipeline.context import RunContext
from sas.pipeline.probe import attach_attribute_pool
from sas.pipeline.pseudo import REASON_NOT_SELECTED
from sas.pipeline.weights import load_or_train_method
from sas.pseudo.types import PseudoCategories
from sas.shielding.head_refit import HeadRefitData, refit_linear_head
from sas.shielding.local_loss import select_classes
from sas.shielding.refit import NO_SHOT, ModelOutputs, Refit, RefitData, fit_refit, to_index_tensor
from sas.training.objective import LocalLossInputs
from sas.training.trainer import TrainedMethod, is_trainable
from sas.utils.files import hash_json

REASON_NOT_TRAINABLE = "the method trains nothing, so only shield.refit=true can shield it"


@dataclass(frozen=True, kw_only=True)
class TrainedModels:
    """The baseline and the shielded model, with what the shield did to each class."""

    baseline: TrainedMethod
    shielded: TrainedMethod  # the baseline itself, unless the shield changed the method's weights
    refit: Refit | None  # applied to the logits of `shielded`; a classifier's refit is in its head instead
    has_cleaned_pool: bool
    local_loss_labels: list[int]
    refit_labels: list[int]
    skip_reasons: dict[int, str]  # by label: why a class with spurious attributes is not shielded

    @property
    def by_variant(self) -> dict[ModelVariant, TrainedMethod]:
        return {ModelVariant.BASELINE: self.baseline, ModelVariant.SHIELDED: self.shielded}

    @property
    def shield_parts(self) -> list[str]:
        """The names of the shield's components that had an effect."""
        parts = {
            "local loss": self.local_loss_labels,
            "neutral refit": self.refit_labels,
            "cleaned pool": self.has_cleaned_pool,
        }
        return [name for name, is_active in parts.items() if is_active]


def run_train_stage(context: RunContext, attributes: Attributes, pseudo_categories: PseudoCategories) -> TrainedModels:
    """Train the baseline, then the shielded model with the same shots and seed, then fit the refit."""
    shield_config = context.config.shield
    baseline = _train_variant(context, ModelVariant.BASELINE, attributes, None, keep_spurious=True)

    local_loss = None
    if shield_config.weight and pseudo_categories.attributes_by_label and is_trainable(baseline.method):
        local_loss = _build_local_loss_inputs(context, attributes, pseudo_categories)
    has_spurious_attributes = any(class_attributes.spurious for class_attributes in attributes.values())
    has_cleaned_pool = shield_config.clean_pool and baseline.method.needs_attributes and has_spurious_attributes
    shielded = baseline
    if local_loss or has_cleaned_pool:
        shielded = _train_variant(
            context, ModelVariant.SHIELDED, attributes, local_loss, keep_spurious=not has_cleaned_pool
        )

    refit = None
    if context.classifier:
        refit_labels = sorted({swap.shot.label for swap in pseudo_categories.swaps})
        if refit_labels:
            shielded = _refit_classifier_head(context, baseline, pseudo_categories)
    else:
        refit_labels = list(pseudo_categories.attributes_by_label) if shield_config.refit else []
        if refit_labels:
            refit = fit_refit(build_refit_data(context, shielded, pseudo_categories))

    local_loss_labels = list(local_loss.attributes) if local_loss else []
    skip_reasons = dict(pseudo_categories.reasons)
    if not refit_labels:
        reason = REASON_NOT_SELECTED if local_loss else REASON_NOT_TRAINABLE
        skip_reasons |= {
            label: reason for label in pseudo_categories.attributes_by_label if label not in local_loss_labels
        }
    return TrainedModels(
        baseline=baseline,
        shielded=shielded,
        refit=refit,
        has_cleaned_pool=has_cleaned_pool,
        local_loss_labels=local_loss_labels,
        refit_labels=refit_labels,
        skip_reasons={} if has_cleaned_pool else skip_reasons,
    )


def _train_variant(
    context: RunContext,
    variant: ModelVariant,
    attributes: Attributes,
    local_loss: LocalLossInputs | None,
    keep_spurious: bool,
) -> TrainedMethod:
    task = context.task
    classes = attach_attribute_pool(context, task.training.classes, attributes, keep_spurious)
    unseen_classes = LabelSpace(())
    if "new" in task.splits and get_method_class(context.config.method).uses_unseen_class_names(context.config.options):
        unseen_classes = attach_attribute_pool(context, task.splits["new"].classes, attributes, keep_spurious)
    return load_or_train_method(context, variant, classes, unseen_classes, local_loss)


def _refit_classifier_head(
    context: RunContext, baseline: TrainedMethod, pseudo_categories: PseudoCategories
) -> TrainedMethod:
    """Return a copy of the user's classifier whose linear head is refitted on the shots and their swaps."""

    def embed_views(views: list[View]) -> Tensor:
        return precompute_embeddings(context.method_backbone, views, context.distributed).cpu()

    shots = context.task.training.shots
    swaps = pseudo_categories.swaps
    shot_indices = {shot: index for index, shot in enumerate(shots)}
    data = HeadRefitData(
        shot_features=embed_views(get_views(shots)),
        labels=to_index_tensor([shot.label for shot in shots]),
        swap_features=embed_views([swap.view for swap in swaps]),
        swap_shot_indices=to_index_tensor([shot_indices[swap.shot] for swap in swaps]),
    )
    method = build_method(context.config.method, {}, context.method_backbone, baseline.classes).eval()
    weight, bias = refit_linear_head(method.get_buffer("weight").cpu(), method.get_buffer("bias").cpu(), data)
    method.load_state_dict({"weight": weight, "bias": bias})
    return replace(baseline, method=method, key=hash_json(baseline.key, hash_tensor(weight), hash_tensor(bias)))


def _build_local_loss_inputs(
    context: RunContext, attributes: Attributes, pseudo_categories: PseudoCategories
) -> LocalLossInputs:
    """Select the top `shield.share` of classes by SCR, with the pseudo images of their attributes."""
    classes = context.task.training.classes
    scr_by_label = {label: attributes[classes[label].id].scr for label in pseudo_categories.attributes_by_label}
    selected_labels = select_classes(scr_by_label, len(classes), context.config.shield.share)
    texts_by_label = {label: pseudo_categories.attributes_by_label[label] for label in selected_labels}
    views_by_text = pseudo_categories.views
    selected_views = {text: views_by_text[text] for texts in texts_by_label.values() for text in texts}
    return LocalLossInputs(context.config.shield.weight, texts_by_label, selected_views)


def build_refit_data(context: RunContext, trained: TrainedMethod, pseudo_categories: PseudoCategories) -> RefitData:
    """Compute the features and logits of the shots, the pseudo images and the swaps under the `trained` method."""
    classifier = Classifier(trained.method)
    shots = context.task.training.shots

    def compute_outputs(views: list[View]) -> ModelOutputs:
        scorer = trained.method, trained.classes
        scores = score_views([scorer], views, description="Scoring for the refit", distributed=context.distributed)
        assert scores.features is not None
        if context.task.has_unnamed_classes:  # prompts such as "a photo of a 7." give meaningless zero-shot logits
            return ModelOutputs(scores.features.cpu(), scores.logits[scorer])
        zero_shot_logits = classifier.compute_zero_shot_logits(scores.features, trained.classes)
        return ModelOutputs(scores.features.cpu(), scores.logits[scorer], zero_shot_logits.cpu())

    shot_indices: dict[Sample | None, int] = {shot: index for index, shot in enumerate(shots)} | {None: NO_SHOT}
    pseudo_images = pseudo_categories.backgrounds
    swaps = pseudo_categories.swaps
    return RefitData(
        compute_outputs(get_views(shots)),
        to_index_tensor([shot.label for shot in shots]),
        compute_outputs([image.view for image in pseudo_images]),
        to_index_tensor([shot_indices[image.shot] for image in pseudo_images]),
        compute_outputs([swap.view for swap in swaps]),
        to_index_tensor([shot_indices[swap.shot] for swap in swaps]),
        to_index_tensor([shot_indices[swap.background.shot] for swap in swaps]),
    )
