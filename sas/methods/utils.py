"""Functions that several methods share."""

import math
from collections.abc import Iterable
from typing import Annotated

import torch
from pydantic import AfterValidator
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, pad

from sas.backbones.edits import Edit
from sas.data.classes import ClassInfo, LabelSpace, build_pseudo_category
from sas.errors import SasError

PROMPT_INIT_STD = 0.02
REFERENCE_BLOCK_COUNT = 12  # the papers state block numbers for ViT-B


def _check_template(template: str) -> str:
    if "{}" not in template:
        raise ValueError(f"'{template}' must contain {{}} as the placeholder for the class name")
    return template


Template = Annotated[str, AfterValidator(_check_template)]


def is_pseudo_category(class_info: ClassInfo) -> bool:
    """Return whether `class_info` represents a spurious attribute instead of a real class."""
    return class_info == build_pseudo_category(class_info.name)


def format_prompts(classes: LabelSpace, template: str | None) -> list[str]:
    """Insert each class name into `template`, or into the class's default template if `template` is None.

    Pseudo categories always use their default template, because a suffix such as "a type of pet" is wrong for them.
    """
    return [
        class_info.prompt
        if template is None or is_pseudo_category(class_info)
        else template.replace("{}", class_info.name)
        for class_info in classes
    ]


def gather_candidate_logits(logits: Tensor, candidates: Tensor | None) -> Tensor:
    """Reduce `logits` from (image_count, class_count) to (image_count, candidate_count), if there are candidates."""
    return logits if candidates is None else logits.gather(1, candidates)


def get_candidate_labels(image_count: int, classes: LabelSpace, candidates: Tensor | None) -> list[list[int]]:
    """Return the labels that each image is scored against: its `candidates`, or all labels if that is None."""
    return [list(range(len(classes)))] * image_count if candidates is None else candidates.tolist()


def build_padding_mask(candidates: Tensor) -> Tensor:
    """Return a mask of shape (image_count, candidate_count) that is true where a label repeats, which is padding."""
    return (candidates[:, :, None] == candidates[:, None, :]).tril(-1).any(-1)


def expand_to_label_space(values: Tensor, classes: LabelSpace) -> Tensor:
    """Reindex `values` from (..., training_class_count) to (..., class_count), with zeros for untrained classes."""
    columns = [-1 if class_info.trained_index is None else class_info.trained_index for class_info in classes]
    return pad(values, (0, 1))[..., columns]


def compute_cosine_distance(features: Tensor, anchors: Tensor) -> Tensor:
    """Compute the mean cosine distance between corresponding rows of two tensors of shape (count, dimension)."""
    return 1 - cosine_similarity(features, anchors, dim=-1).mean()


def init_prompt_tokens(*shape: int) -> nn.Parameter:
    """Create a parameter of normally distributed prompt tokens."""
    return nn.Parameter(PROMPT_INIT_STD * torch.randn(shape))


def build_text_edits(prompts: Iterable[Tensor]) -> list[Edit]:
    """Build deep text prompts: each replaces the context at the input of one block, starting with the second."""
    return [Edit(block_index, prompt) for block_index, prompt in enumerate(prompts, 1)]


def build_image_edits(prompts: Iterable[Tensor]) -> list[Edit]:
    """Build deep image prompts: the first is appended to the patches, and each later one replaces its predecessor."""
    return [Edit(block_index, prompt, insert=block_index == 0) for block_index, prompt in enumerate(prompts)]


def resolve_block_number(option_name: str, value: int | None, default: int, block_count: int, minimum: int = 1) -> int:
    """Resolve an option that selects a transformer block to a one-based block number.

    Args:
        option_name: The option's key, for the error message.
        value: The option's value. None selects `default`, scaled to `block_count`.
        default: The published block number, for a tower of `REFERENCE_BLOCK_COUNT` blocks.
        block_count: The number of blocks in the tower.
        minimum: Lower bound of the scaled default.
    """
    block_number = value or max(minimum, math.ceil(default * block_count / REFERENCE_BLOCK_COUNT))
    if block_number > block_count:
        raise SasError(
            f"options.{option_name} is {block_number}, but the backbone has {block_count} blocks. "
            f"Set it to at most {block_count}."
        )
    return block_number
