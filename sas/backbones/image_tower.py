"""The image encoder's forward pass, with edits and access to hidden states."""

import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sas.backbones.edits import Edit
from sas.backbones.ops import get_checkpointing_threshold, run_with_gradient_checkpointing


@dataclass(frozen=True)
class ImageTrace:
    """The outputs of an image tower."""

    features: Tensor  # (images, dimension), not normalized
    prompts: Tensor  # (images, slots, width): the inserted tokens after the last block
    states: dict[int, Tensor]  # (images, length, width): the output of each of `output_blocks`, by index


class ImageTower(nn.Module):
    """Runs a library's vision transformer block by block. Subclasses adapt each library's module names."""

    blocks: nn.ModuleList
    first_norm: nn.Module
    final_norm: nn.Module
    width: int = 0
    class_token_count: int = 0  # the number of tokens before the patch tokens

    def embed(self, pixels: Tensor) -> Tensor:
        """Return input tokens (images, length, width), including position embeddings."""
        raise NotImplementedError

    def run_block(self, block: nn.Module, states: Tensor) -> Tensor:
        return block(states)

    def run_last_block(self, block: Any, states: Tensor, token_indices: Tensor) -> Tensor:
        """Return `run_block(block, states)[:, token_indices]` without computing the other tokens."""
        raise NotImplementedError

    def pool(self, states: Tensor) -> Tensor:
        """Pool and project the last block's `states` (images, length, width) to features (images, dimension)."""
        raise NotImplementedError

    def forward(
        self,
        pixels: Tensor,
        edits: Sequence[Edit] = (),
        output_blocks: Collection[int] = (),
        frozen_states: Tensor | None = None,
    ) -> ImageTrace:
        """See `Backbone.trace_images`."""
        states = self.embed(pixels) if frozen_states is None else frozen_states
        start_index = 0 if frozen_states is None else min(edit.block for edit in edits)
        input_token_count = states.shape[1]
        block_outputs = {}
        uses_checkpointing = torch.is_grad_enabled() and states.shape[:2].numel() > get_checkpointing_threshold(
            states.device
        )
        call: Callable[..., Tensor] = run_with_gradient_checkpointing if uses_checkpointing else operator.call
        for index in range(start_index, len(self.blocks)):
            block = self.blocks[index]
            for edit in (edit for edit in edits if edit.block == index):
                states = edit.apply(states, start=None)
            if index == 0:
                states = self.first_norm(states)
            if self.class_token_count and index == len(self.blocks) - 1 and index not in output_blocks:
                # Only the class token and the prompts are read after the last block.
                token_indices = torch.arange(states.shape[1], device=states.device)
                token_indices = torch.cat([token_indices[: self.class_token_count], token_indices[input_token_count:]])
                input_token_count = self.class_token_count
                states = call(self.run_last_block, block, states, token_indices)
            else:
                states = call(self.run_block, block, states)
            if index in output_blocks:
                block_outputs[index] = states
        # SigLIP pools all tokens that it receives, so the prompts are removed first.
        return ImageTrace(self.pool(states[:, :input_token_count]), states[:, input_token_count:], block_outputs)


class OpaqueImageTower(ImageTower):
    """An image encoder that runs as a whole, such as a ResNet. It has no `blocks` and accepts no edits."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.blocks = nn.ModuleList()

    def forward(self, pixels: Tensor, *block_arguments: object, **block_options: object) -> ImageTrace:
        features = self.model(pixels)
        return ImageTrace(features, features.new_empty(pixels.shape[0], 0, 0), {})
