"""Frozen outputs of the image tower for cached views, which a method that reads pixels would recompute every step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sas.backbones.backbone import Backbone, ImageBatch
from sas.data.images import View

MAX_STORED_BYTES = 2**31  # about 3,500 views of ViT-B/16's states


class FrozenOutputCache:
    """Keeps each view's frozen features, and its states after `block_count` blocks, on the device."""

    def __init__(self, backbone: Backbone, block_count: int) -> None:
        self.backbone = backbone
        self.output_blocks = [block_count - 1] if block_count else []
        self._outputs: dict[View, list[Tensor]] = {}
        self._stored_bytes = 0

    def build_batch(self, views: Sequence[View], pixels: Tensor) -> ImageBatch:
        """Return `pixels` with their frozen outputs. Views beyond `MAX_STORED_BYTES` are computed at every use."""
        rows = [
            self._outputs.get(view) or self._compute_outputs(view, pixels[index]) for index, view in enumerate(views)
        ]
        features, *states = map(torch.cat, zip(*rows, strict=True))
        return ImageBatch(pixels, features, frozen_states=states[0] if states else None)

    def _compute_outputs(self, view: View, pixels: Tensor) -> list[Tensor]:
        # In a batch, rounding would depend on the other images, and a resumed run would differ.
        trace = self.backbone.trace_images(pixels[None], output_blocks=self.output_blocks)
        outputs = [trace.features, *trace.states.values()]
        self._stored_bytes += sum(output.nbytes for output in outputs)
        if self._stored_bytes <= MAX_STORED_BYTES:
            self._outputs[view] = outputs
        return outputs
