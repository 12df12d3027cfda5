"""A custom prompt-learning method: learned context vectors, deep text prompts and visual prompts.

Run these commands in the directory that contains `examples`:

    python -m sas.testing examples.deep_prompts:DeepPrompts
    PYTHONPATH=. sas run DATA --out runs/deep method=examples.deep_prompts:DeepPrompts
"""

from functools import partial

import torch
from torch import nn

import sas


class DeepPrompts(sas.Method):
    class Options(sas.Settings):
        depth: int = 3  # number of prompted text blocks
        image_tokens: int = 2

    needs_pixels = True  # visual prompts change the image features, so cached features are invalid

    def __init__(self, backbone, classes, options):
        backbone.require_image_blocks("DeepPrompts inserts prompts into")
        super().__init__(backbone, classes, options)
        self.context = nn.Parameter(backbone.get_token_embeddings("a photo of a"))
        self.text_prompts = nn.Parameter(0.02 * torch.randn(options.depth - 1, *self.context.shape))
        self.image_prompt = nn.Parameter(0.02 * torch.randn(options.image_tokens, backbone.image.width))

    def forward(self, images, classes, candidates=None):
        # Block 0 receives the context. Each later block receives a prompt that replaces the context's hidden states.
        text_edits = [sas.Edit(block_index, prompt) for block_index, prompt in enumerate(self.text_prompts, 1)]
        class_features = self.backbone.encode_texts([f"{name}." for name in classes.names], self.context, text_edits)
        image_edits = [sas.Edit(0, self.image_prompt, insert=True)]
        image_features = images.encode(partial(self.backbone.encode_images, edits=image_edits))
        return self.score(image_features, class_features, candidates)
