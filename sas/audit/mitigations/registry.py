"""The mitigation registry, and model selection among a mitigation's candidates."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from sas.audit.dataset import NotApplicableError
from sas.audit.mitigations import representation, resampling, reweighting, text_guided
from sas.audit.mitigations.base import Candidate, Candidates, MitigationContext
from sas.errors import SasError, format_suggestion

Level = Literal["none", "val-select", "val-fit", "full"]
Branch = Literal["baseline", "dataset", "model", "inference"]
HeadInput = Literal["standardized", "normalized"]

LEVELS: dict[Level, str] = {
    "none": "No group labels",
    "val-select": "Validation groups, only to choose settings",
    "val-fit": "Validation groups, also trained on",
    "full": "Training and validation groups",
}


@dataclass(frozen=True)
class Mitigation:
    """A registry entry. `level` is the most supervision that it uses; at "none", its hyperparameters are fixed."""

    title: str
    branch: Branch
    level: Level
    fit_candidates: Callable[[MitigationContext], Candidates]
    extra_inputs: str = ""
    head_input: HeadInput | None = "standardized"  # the features in which its logits are affine; None if nonlinear

    def fit(self, context: MitigationContext) -> Candidate:
        """Return the earliest candidate with the best validation score."""
        if self.level == "full" and not context.grouped_train.has_conflicting_samples:
            origin = "" if context.train.has_attribute.all() else " after pseudo-labeling"
            raise NotApplicableError(f"No class has training samples with two attribute values{origin}.")
        candidates = list(self.fit_candidates(context))
        if len(candidates) == 1:
            return candidates[0]
        return max(candidates, key=lambda candidate: context.scorer(candidate.predict))

    def describe_supervision(self, context: MitigationContext) -> tuple[Level, str]:
        """Return the effective level, given the labels in `context`, and a description of the labels used."""
        has_train_group = context.train.has_attribute
        has_validation_groups = context.validation.has_conflicting_samples
        level = self.level
        inputs = [self.extra_inputs] if self.extra_inputs else []
        if level == "full" and has_train_group.any():
            inputs.append("training groups" + ("" if has_train_group.all() else ", with SSA pseudo-labels if unknown"))
        elif level in ("full", "val-fit"):
            inputs.append("validation groups to fit" + (", through SSA pseudo-labels" if level == "full" else ""))
            level = "val-fit"
        elif not has_validation_groups:
            level = "none"
        if self.level == "none":
            inputs.append("fixed settings")
        else:
            inputs.append(f"chosen by {context.describe_scorer()}")
        return level, "; ".join(inputs)


ATTRIBUTE_TEXTS = "attribute texts"

MITIGATIONS = {
    "plain": Mitigation("Plain head", "baseline", "none", resampling.fit_erm),
    "class_balanced": Mitigation("Class-balanced head", "baseline", "none", resampling.fit_class_balanced),
    "zero_shot": Mitigation("Zero-shot", "baseline", "none", text_guided.fit_zero_shot, "class names", "normalized"),
    "group_balanced": Mitigation("Group-balanced resampling", "dataset", "full", resampling.fit_group_balanced),
    "cluster_balanced": Mitigation(
        "Cluster-balanced resampling", "dataset", "val-select", resampling.fit_cluster_balanced
    ),
    "background_swap": Mitigation(
        "Background swap", "dataset", "none", resampling.fit_background_swap, "foreground masks"
    ),
    "embedding_swap": Mitigation("Background swap on embeddings", "dataset", "full", resampling.fit_embedding_swap),
    "eiil_irm": Mitigation("EIIL with IRM", "dataset", "val-select", resampling.fit_eiil_irm),
    "group_dro": Mitigation("Group DRO", "model", "full", reweighting.fit_group_dro),
    "ssa": Mitigation("SSA", "model", "val-fit", reweighting.fit_ssa),
    "jtt": Mitigation("JTT", "model", "val-select", reweighting.fit_jtt),
    "lff": Mitigation("LfF", "model", "val-select", reweighting.fit_lff),
    "dfr": Mitigation("DFR", "model", "val-fit", reweighting.fit_dfr),
    "afr": Mitigation("AFR", "model", "val-select", reweighting.fit_afr),
    "adversarial": Mitigation("Adversarial removal", "model", "full", representation.fit_adversarial, head_input=None),
    "contrastive_adapter": Mitigation(
        "Contrastive adapter",
        "model",
        "val-select",
        representation.fit_contrastive_adapter,
        "class names",
        head_input=None,
    ),
    "explanation_penalty": Mitigation("Explanation penalty", "model", "full", representation.fit_explanation_penalty),
    "leace": Mitigation("LEACE", "model", "full", representation.fit_leace),
    "text_projection": Mitigation(
        "Text projection", "inference", "none", text_guided.fit_text_projection, ATTRIBUTE_TEXTS, "normalized"
    ),
    "roboshot": Mitigation("RoboShot", "inference", "none", text_guided.fit_roboshot, ATTRIBUTE_TEXTS, "normalized"),
    "concept_intervention": Mitigation(
        "Concept intervention", "inference", "none", text_guided.fit_concept_intervention, ATTRIBUTE_TEXTS, "normalized"
    ),
    "concept_decorrelation": Mitigation(
        "Concept intervention, decorrelated",
        "inference",
        "none",
        partial(text_guided.fit_concept_intervention, decorrelate=True),
        ATTRIBUTE_TEXTS,
        "normalized",
    ),
}


def get_mitigation(name: str) -> Mitigation:
    if name not in MITIGATIONS:
        raise SasError(f"Unknown mitigation '{name}'. {format_suggestion(name, MITIGATIONS)}")
    return MITIGATIONS[name]
