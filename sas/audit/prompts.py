"""Text embeddings for the text-guided detectors and mitigations."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.preprocessing import normalize

from sas.data.attributes import Attributes, ClassAttributes
from sas.data.classes import LabelSpace, build_pseudo_category

# Only the first classes and the most common attributes are paired, because the prompt count is their product.
MAX_PAIRED_CLASS_COUNT = 32
MAX_PAIRED_ATTRIBUTE_COUNT = 8


@dataclass(frozen=True, kw_only=True)
class PromptEmbeddings:
    """Unit-length text embeddings. A concept is the text of an attribute."""

    classes: np.ndarray  # (class_count, dimension)
    neutral: np.ndarray  # (dimension,), a prompt without a class or an attribute
    concept_names: tuple[str, ...]
    concepts: np.ndarray  # (concept_count, dimension)
    spurious_mask: np.ndarray  # (class_count, concept_count)
    core_mask: np.ndarray  # (class_count, concept_count)
    pairs: np.ndarray  # (paired_class_count, paired_attribute_count, dimension)


def embed_prompts(
    embed_texts: Callable[[Sequence[str]], np.ndarray], classes: LabelSpace, attributes: Attributes
) -> PromptEmbeddings:
    """Embed the class prompts, every attribute, and prompts that pair a class with a spurious attribute."""
    per_class = [attributes.get(class_info.id, ClassAttributes(class_info.name)) for class_info in classes]
    concept_names = tuple(dict.fromkeys(attribute.text for entry in per_class for attribute in entry.all_attributes))
    spurious_counts = Counter(text for entry in per_class for text in entry.spurious_texts)
    paired_texts = [text for text, _ in spurious_counts.most_common(MAX_PAIRED_ATTRIBUTE_COUNT)]
    paired_prompts = classes.prompts[:MAX_PAIRED_CLASS_COUNT]
    texts = [
        *classes.prompts,
        "a photo.",
        *(build_pseudo_category(name).prompt for name in concept_names),
        *(f"{prompt.rstrip('.')} with {text}." for prompt in paired_prompts for text in paired_texts),
    ]
    boundaries = np.cumsum([len(classes), 1, len(concept_names)])
    class_embeddings, neutral, concepts, pairs = np.split(normalize(embed_texts(texts)), boundaries)
    return PromptEmbeddings(
        classes=class_embeddings,
        neutral=neutral[0],
        concept_names=concept_names,
        concepts=concepts,
        spurious_mask=np.array([np.isin(concept_names, entry.spurious_texts) for entry in per_class]),
        core_mask=np.array([np.isin(concept_names, [core.text for core in entry.core]) for entry in per_class]),
        pairs=pairs.reshape(len(paired_prompts), len(paired_texts), class_embeddings.shape[1]),
    )
