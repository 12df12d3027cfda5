"""The inputs of an audit, independent of their source."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from sas.audit.dataset import EmbeddingDataset, Predictor
from sas.audit.prompts import PromptEmbeddings
from sas.data.dataset import Origin
from sas.data.groups import Pair


@dataclass(frozen=True, kw_only=True)
class ImageAccessor:
    """Access to the samples' images, as uint8 arrays of the model's input size: (image_count, size, size, 3)."""

    load: Callable[[np.ndarray], np.ndarray]  # sample indices to images
    embed: Callable[[np.ndarray], np.ndarray]  # images to unstandardized embeddings
    classify: Predictor | None = None  # the audited model; None if that is the ERM head
    # Sample indices to boolean masks, shape (image_count, size, size): the user's files, and a segmenter's output.
    load_foreground_masks: Callable[[np.ndarray], np.ndarray] | None = None
    predict_foreground_masks: Callable[[np.ndarray], np.ndarray] | None = None


@dataclass(frozen=True, kw_only=True)
class CueScorer:
    """A vision-language model's embeddings, to match backgrounds with cues if the audited model has no text tower."""

    prompts: PromptEmbeddings
    embed_images: Callable[[np.ndarray], np.ndarray]  # images of `ImageAccessor.load` to the space of `prompts`


@dataclass(frozen=True, kw_only=True)
class AuditInputs:
    """Every array has one entry per sample. The audited model is an ERM head, unless `predictions` are given."""

    name: str
    dataset: EmbeddingDataset
    splits: np.ndarray  # TRAIN, VALIDATION or TEST
    class_names: Sequence[str]
    value_names: Sequence[str]  # of the attribute
    sample_names: Sequence[str]
    model_title: str = "a plain linear head on the embeddings"
    predictions: np.ndarray | None = None  # only those of held-out samples are read
    other_predictions: Mapping[str, np.ndarray] = field(default_factory=dict)  # of models to compare with, by title
    environments: np.ndarray | None = None  # may contain UNKNOWN; default: the attribute
    prompts: PromptEmbeddings | None = None
    images: ImageAccessor | None = None
    cue_scorer: CueScorer | None = None  # default: `prompts` and `images.embed`
    test_origin: Origin = "test"  # the source of the samples that `splits` marks as TEST
    copy_ids: Sequence[int] = ()  # copies of one image have the same id
    subjects: Sequence[str | None] = ()
    dataset_pairs: frozenset[Pair] = frozenset()  # the groups of the dataset from which the samples were drawn
