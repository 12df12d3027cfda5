"""Shared-prefix sequence packing for text towers with causal attention.

A row holds the shared prefix once, then the rest of several texts. A mask lets each token see only the prefix and
its own text, so the result is exact. Rows have a bounded width, so the cost is linear in the number of texts.
"""

import heapq
import math
from typing import NamedTuple

import torch
from torch import Tensor

from sas.backbones.compilation import cache_as_constant
from sas.utils.tensors import to_device

# Wider rows repeat the prefix less often but spend more on masked attention.
TARGET_ROW_LENGTH = 128


class Packing(NamedTuple):
    """Index maps between one padded sequence per text and the packed rows."""

    pack_indices: Tensor  # (rows, columns): each slot's index into the flattened (texts, max_length) layout
    unpack_indices: Tensor  # (texts, max_length): each token's index into the flattened (rows, columns) layout
    mask: Tensor  # (rows, 1, columns, columns), additive

    def pack(self, states: Tensor) -> Tensor:
        """Rearrange (groups, texts, max_length, width) to (groups, rows, columns, width)."""
        return _gather_tokens(states, self.pack_indices)

    def unpack(self, states: Tensor) -> Tensor:
        """Invert `pack`."""
        return _gather_tokens(states, self.unpack_indices)


def _gather_tokens(states: Tensor, index: Tensor) -> Tensor:
    return states.flatten(1, 2).index_select(1, index.flatten()).unflatten(1, index.shape)


@cache_as_constant(Packing, max_size=256)
def plan_packing(lengths: tuple[int, ...], prefix_length: int, device: torch.device) -> Packing:
    """Assign texts with these token `lengths` to rows. Their first `prefix_length` tokens have equal states."""
    max_length = max(lengths)
    row_count = min(len(lengths), math.ceil(sum(length - prefix_length for length in lengths) / TARGET_ROW_LENGTH))
    row_ends = [(prefix_length, row) for row in range(row_count)]
    row_and_offset = {}
    # Longest-first assignment to the shortest row balances the rows, which minimizes padding.
    for text_index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        end, row = row_ends[0]
        row_and_offset[text_index] = row, end
        heapq.heapreplace(row_ends, (end + lengths[text_index] - prefix_length, row))
    column_count = max(row_ends)[0]

    text_rows, text_offsets = torch.tensor([row_and_offset[text_index] for text_index in range(len(lengths))]).T[
        ..., None
    ]
    position = torch.arange(max_length).minimum(torch.tensor(lengths)[:, None] - 1)
    unpack_indices = text_rows * column_count + torch.where(
        position < prefix_length, position, text_offsets + position - prefix_length
    )
    token_index = torch.arange(len(lengths))[:, None] * max_length + position
    pack_indices = torch.zeros(row_count * column_count, dtype=torch.long)
    pack_indices = pack_indices.scatter_reduce(0, unpack_indices.flatten(), token_index.flatten(), "amax").view(
        row_count, column_count
    )

    # Padding comes last in its row, so causality already hides it from every real token.
    slot_text_indices = pack_indices // max_length
    column = torch.arange(column_count)
    visible_mask = ((slot_text_indices[:, :, None] == slot_text_indices[:, None, :]) | (column < prefix_length)) & (
        column <= column[:, None]
    )
    mask = torch.zeros(visible_mask.shape).masked_fill(~visible_mask, -math.inf)[:, None]
    return Packing(*(to_device(tensor, device) for tensor in (pack_indices, unpack_indices, mask)))
