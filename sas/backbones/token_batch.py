"""Padded token ids on the device, with the lengths that the host needs to plan a text pass."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sas.backbones.compilation import cache_as_constant
from sas.utils.tensors import to_device


class TokenBatch(NamedTuple):
    ids: Tensor  # (texts, max_length), with zeros for soft tokens and padding
    end_positions: Tensor  # (texts,): the position of each text's last token
    lengths: tuple[int, ...]  # an upper bound of each text's token count
    prefix_length: int  # the number of leading ids that all texts share, excluding any last token

    def get_range(self, text_range: slice) -> TokenBatch:
        lengths = self.lengths[text_range]
        ids = self.ids[text_range, : max(lengths)]
        return TokenBatch(ids, self.end_positions[text_range], lengths, self.prefix_length)

    def select(self, indices: Tensor) -> TokenBatch:
        """Return the texts at `indices` (count,). The host never reads `indices`, so all get the maximum length."""
        lengths = (max(self.lengths),) * len(indices)
        return TokenBatch(self.ids[indices], self.end_positions[indices], lengths, self.prefix_length)


@cache_as_constant(TokenBatch, max_size=64)
def build_token_batch(sequences: tuple[tuple[int, ...], ...], device: torch.device) -> TokenBatch:
    lengths = tuple(map(len, sequences))
    max_length = max(lengths)
    padded_ids = np.array([ids + (0,) * (max_length - len(ids)) for ids in sequences]).clip(min=0)
    max_prefix_length = min(lengths) - 1
    prefix_length = next(
        (position for position in range(max_prefix_length) if len({ids[position] for ids in sequences}) > 1),
        max_prefix_length,
    )
    return TokenBatch(to_device(padded_ids, device), to_device(np.array(lengths) - 1, device), lengths, prefix_length)
