"""The official trainers' computation: all 77 positions, every class, full blocks, no gradient checkpointing."""

from dataclasses import fields

import torch
from torch import Tensor

from sas.backbones.backbone import Backbone, ImageBatch
from sas.backbones.edits import Edit
from sas.backbones.hardware import Hardware
from sas.backbones.hub import resolve_model_source
from sas.backbones.transformers_models import load_transformers
from sas.data.classes import LabelSpace
from sas.methods.method import Method


class ReferenceBackbone(Backbone):
    """Like the official code, it tokenizes and embeds its prompts once."""

    def encode_texts(self, texts, context=None, edits=(), truncate=False) -> Tensor:
        tower = self.text
        start = len(tower.tokenizer.start_ids)
        states, end_positions = self._embed_tokens(tuple(texts), context.shape[-2])
        with self.hardware.autocast():
            states = Edit(0, context.flatten(0, -2)).apply(states, start) + tower.positions
            for index, block in enumerate(tower.blocks):
                for edit in (edit for edit in edits if edit.block == index):
                    states = edit.apply(states, start)
                states = block(states, None, is_causal=True)
            features = tower.projection(
                tower.final_norm(states)[torch.arange(len(end_positions), device=self.device), end_positions]
            )
        return features.float()[None] if context.ndim == 4 else features.float()

    def encode_images(self, pixels: Tensor, edits=()) -> Tensor:
        return self.trace_images(pixels, edits, output_blocks=[len(self.image.blocks) - 1]).features

    def _embed_tokens(self, texts: tuple[str, ...], soft_token_count: int) -> tuple[Tensor, Tensor]:
        cached_embeddings = self.__dict__.setdefault("prompts", {})
        tokenizer = self.text.tokenizer
        if (texts, soft_token_count) not in cached_embeddings:
            sequences = [tokenizer.build_input_ids(text, soft_token_count) for text in texts]
            ids = torch.tensor(
                [sequence + (0,) * (tokenizer.context_length - len(sequence)) for sequence in sequences],
                device=self.device,
            )
            end_positions = torch.tensor([len(sequence) - 1 for sequence in sequences], device=self.device)
            cached_embeddings[texts, soft_token_count] = self.text.token_embedding(ids.clamp(min=0)), end_positions
        return cached_embeddings[texts, soft_token_count]


def load_reference_backbone(directory: str, hardware: Hardware) -> Backbone:
    """Load a CLIP directory. In half precision the whole model is converted, as in the official code."""
    loaded = load_transformers(resolve_model_source(directory, "backbone"), hardware, attention="sdpa")
    for tower in (loaded.text, loaded.image):
        tower.to(hardware.device, hardware.dtype).eval().requires_grad_(False)
    return ReferenceBackbone(**{field.name: getattr(loaded, field.name) for field in fields(loaded) if field.init})


def compute_base_loss(method: Method, pixels: Tensor, labels: Tensor, classes: LabelSpace) -> Tensor:
    scores = method(ImageBatch(pixels), classes)
    return method.classification_loss(scores, labels) + sum(scores.losses.values())
