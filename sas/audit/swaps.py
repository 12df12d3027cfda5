"""Composites of foregrounds and the backgrounds of training images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image
from sklearn.preprocessing import normalize

from sas.audit.dataset import EmbeddingDataset, NotApplicableError
from sas.audit.inputs import AuditInputs, CueScorer, ImageAccessor
from sas.evaluation.estimates import ALIGNED, CONFLICTING
from sas.pseudo.compositing import composite_foreground, estimate_channel_range, inpaint_foreground
from sas.pseudo.paired_swaps import sample_background_indices
from sas.pseudo.segmentation import find_scene_classes
from sas.utils.progress import logger, track_progress

MAX_CLASS_COUNT = 8
MAX_BACKGROUNDS_PER_CLASS = 32


@dataclass(frozen=True, kw_only=True)
class SwapSet:
    """Each foreground on two backgrounds. Axes of length 2 are indexed by ALIGNED and CONFLICTING."""

    sample_indices: np.ndarray  # (foreground_count,)
    labels: np.ndarray  # (foreground_count,)
    background_indices: np.ndarray  # (2, foreground_count), into the swapper's backgrounds
    images: np.ndarray  # (2 * foreground_count, size, size, 3), with the aligned composites first
    dataset: EmbeddingDataset  # the unstandardized embeddings of `images`; the attribute is ALIGNED or CONFLICTING


class BackgroundSwapper:
    """Composites foregrounds onto inpainted training backgrounds.

    Backgrounds come from the training split, since a balanced test split has no class-specific backgrounds. A class's
    cues, the spurious attribute texts, narrow the choice: aligned backgrounds match them most, conflicting ones least.
    """

    def __init__(
        self, inputs: AuditInputs, images: ImageAccessor, train_indices: np.ndarray, test_labels: np.ndarray, seed: int
    ) -> None:
        self.inputs = inputs
        self.accessor = images
        self.seed = seed
        self.cue_scorer = inputs.cue_scorer
        if self.cue_scorer is None and inputs.prompts:
            self.cue_scorer = CueScorer(prompts=inputs.prompts, embed_images=images.embed)
        labels = inputs.dataset.labels
        candidate_labels = self._select_labels(labels[train_indices], test_labels)
        indices = self._sample_indices(train_indices, candidate_labels, MAX_BACKGROUNDS_PER_CLASS)
        logger.info(f"Testing the backgrounds of {len(candidate_labels)} classes (pixels.swaps=0 skips this).")
        sources, masks = self._load_segmented_images(indices)
        scene_labels = find_scene_classes(zip(labels[indices].tolist(), masks, strict=True))
        self.labels = [label for label in candidate_labels if label not in scene_labels]
        if len(self.labels) < 2:
            raise NotApplicableError(
                "A background swap requires two classes with held-out images and a distinct foreground, "
                "but these images are scenes or textures."
            )
        keep_indices = np.flatnonzero(np.isin(labels[indices], self.labels))
        self.background_labels = labels[indices[keep_indices]]
        self.backgrounds = [inpaint_foreground(sources[index], masks[index]) for index in keep_indices]
        self.channel_ranges = [estimate_channel_range(sources[index], masks[index]) for index in keep_indices]

    def get_cue_scores(self, label: int) -> dict[str, np.ndarray]:
        """Return the cosine similarity of every background to each of the class's cues, by cue."""
        if self.cue_scorer is None:
            return {}
        prompts = self.cue_scorer.prompts
        return {
            prompts.concept_names[index]: self._background_embeddings @ prompts.concepts[index]
            for index in np.flatnonzero(prompts.spurious_mask[label])
        }

    def build_swaps(self, split_indices: np.ndarray, foreground_count: int) -> SwapSet:
        """Composite up to `foreground_count` samples of `split_indices`, divided equally among `labels`."""
        indices = self._sample_indices(split_indices, self.labels, max(1, foreground_count // len(self.labels)))
        if not len(indices):
            raise NotApplicableError("The split has no images of the classes whose backgrounds were tested.")
        labels = self.inputs.dataset.labels[indices]
        background_indices = sample_background_indices(labels, self._select_backgrounds, self.seed)
        sources, masks = self._load_segmented_images(indices)
        composites: list[np.ndarray] = []
        embeddings = []
        with track_progress("Swapping backgrounds", background_indices.size) as advance:
            for arm_indices in background_indices:
                arm_images = [
                    np.asarray(composite_foreground(source, mask, self.backgrounds[index], self.channel_ranges[index]))
                    for source, mask, index in zip(sources, masks, arm_indices, strict=True)
                ]
                composites += arm_images
                embeddings.append(self.accessor.embed(np.stack(arm_images)))
                advance(len(arm_images))
        arms = np.repeat([ALIGNED, CONFLICTING], len(indices))
        return SwapSet(
            sample_indices=indices,
            labels=labels,
            background_indices=background_indices,
            images=np.stack(composites),
            dataset=EmbeddingDataset(np.concatenate(embeddings), np.tile(labels, 2), arms),
        )

    @cached_property
    def _background_embeddings(self) -> np.ndarray:
        assert self.cue_scorer
        return normalize(self.cue_scorer.embed_images(np.stack([np.asarray(image) for image in self.backgrounds])))

    def _select_labels(self, train_labels: np.ndarray, test_labels: np.ndarray) -> list[int]:
        """Select the largest classes that have cues, or the largest classes if none has. Return at least two."""
        class_count = len(self.inputs.class_names)
        has_cue = self.cue_scorer.prompts.spurious_mask.any(1) if self.cue_scorer else np.zeros(class_count, dtype=bool)
        order = np.lexsort((-np.bincount(train_labels), ~has_cue))
        order = order[np.isin(order, test_labels)]
        class_count = max(2, has_cue[order].sum()) if has_cue[order].any() else len(order)
        return order[: min(class_count, MAX_CLASS_COUNT)].tolist()

    def _select_backgrounds(self, label: int) -> tuple[np.ndarray, np.ndarray]:
        aligned = np.flatnonzero(self.background_labels == label)
        conflicting = np.flatnonzero(self.background_labels != label)
        if cue_scores := self.get_cue_scores(label):
            scores = np.mean(list(cue_scores.values()), axis=0)
            aligned = aligned[scores[aligned] >= np.median(scores[aligned])]
            conflicting = conflicting[scores[conflicting] <= np.median(scores[conflicting])]
        return aligned, conflicting

    def _sample_indices(self, split_indices: np.ndarray, labels: Sequence[int], count_per_class: int) -> np.ndarray:
        shuffled = np.random.default_rng(self.seed).permutation(split_indices)
        shuffled_labels = self.inputs.dataset.labels[shuffled]
        return np.concatenate([shuffled[shuffled_labels == label][:count_per_class] for label in labels])

    def _load_segmented_images(self, indices: np.ndarray) -> tuple[list[Image.Image], np.ndarray]:
        load_masks = self.accessor.load_foreground_masks or self.accessor.predict_foreground_masks
        assert load_masks
        return [Image.fromarray(image) for image in self.accessor.load(indices)], load_masks(indices)
