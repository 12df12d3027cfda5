"""A frozen vision-language model: its tokenizer, preprocessing, logit scale and both towers."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from sas.backbones.edits import Edit
from sas.backbones.embedding_cache import EmbeddingCache
from sas.backbones.hardware import Hardware
from sas.backbones.image_tower import ImageTower, ImageTrace
from sas.backbones.preprocessing import Preprocessing
from sas.backbones.step_text_cache import StepTextFeatureCache
from sas.backbones.text_tower import TextTower
from sas.backbones.tokenizer import TextCorrection, tokenize_texts
from sas.code_version import hash_code
from sas.data.classes import build_pseudo_category
from sas.data.images import View, check_images
from sas.distributed import SINGLE_PROCESS, DistributedContext
from sas.errors import SasError
from sas.utils.files import hash_json

CPU_BATCH_SIZE = 8
GPU_BATCH_SIZE = 128
CPU_MICRO_BATCH_SIZE = 4
TEXT_BATCH_SIZE_FACTOR = 4
# Limits of the text features that are reused between evaluation batches. Several methods take turns on each batch.
MAX_REUSED_TEXT_PASS_COUNT = 4
MAX_REUSED_TEXT_VALUE_COUNT = 2**24


@dataclass(frozen=True)
class ImageBatch:
    """The image input of a method: `pixels` (images, 3, size, size), frozen `features` (images, dimension), or both."""

    pixels: Tensor | None = None
    features: Tensor | None = None
    tuned: Tensor | None = None  # the method's `image_features` of the first images, from earlier in this step
    frozen_states: Tensor | None = None  # (images, length, width), after the method's `frozen_block_count` blocks

    def require_pixels(self) -> Tensor:
        if self.pixels is None:
            raise SasError("The method reads pixels, but was given cached features. Set its needs_pixels = True.")
        return self.pixels

    def encode(self, tower: Callable[[Tensor], Tensor]) -> Tensor:
        """Return `tower(pixels)` up to each feature's norm, reusing `tuned`. `tower` must not depend on the classes."""
        if self.tuned is None:
            return tower(self.require_pixels())
        remaining_pixels = self.require_pixels()[len(self.tuned) :]
        return torch.cat([self.tuned, tower(remaining_pixels)]) if len(remaining_pixels) else self.tuned

    def select(self, indices: slice | Tensor) -> ImageBatch:
        """Return the images at `indices`."""
        pixels, features, states = (None if tensor is None else tensor[indices] for tensor in self._get_inputs())
        return ImageBatch(pixels, features, frozen_states=states)

    def join(self, other: ImageBatch) -> ImageBatch:
        """Concatenate two batches, keeping the fields that both have."""
        pixels, features, states = (
            None if first is None or second is None else torch.cat([first, second])
            for first, second in zip(self._get_inputs(), other._get_inputs(), strict=True)
        )
        return ImageBatch(pixels, features, frozen_states=states)

    def _get_inputs(self) -> tuple[Tensor | None, ...]:
        return self.pixels, self.features, self.frozen_states


@dataclass(eq=False)
class Backbone:
    """A frozen vision-language model. It is not an `nn.Module`, so a method does not train, save or synchronize it.

    `encode_*` methods are differentiable. `embed_*` methods return frozen features through the embedding cache.
    All features are fp32, and none is normalized unless its function says so.
    """

    name: str  # includes the revision, so that `load_backbone(name)` loads the same weights
    revision: str
    text: TextTower
    image: ImageTower
    preprocessing: Preprocessing
    logit_scale: float
    dimension: int
    hardware: Hardware
    quantized_encoder: Callable[[Tensor], Tensor] | None = None  # replaces `image` in frozen passes without gradients
    step_text_cache: StepTextFeatureCache = field(default_factory=StepTextFeatureCache, init=False, repr=False)
    _recent_text_passes: dict[object, Tensor] = field(default_factory=dict, init=False, repr=False)

    @property
    def device(self) -> torch.device:
        return self.hardware.device

    @cached_property
    def code_hash(self) -> str:
        return hash_code("sas.backbones.loading")

    @property
    def identity(self) -> list[object]:
        """The JSON values that identify the weights and the preprocessing of images and texts."""
        return [self.revision, asdict(self.preprocessing), *self.text.tokenizer.corrections]

    @property
    def fingerprint(self) -> str:
        """A hash of everything that determines the features on this hardware."""
        return hash_json(*self.identity, self.hardware.precision, self.code_hash)

    @property
    def cache(self) -> EmbeddingCache:
        return EmbeddingCache(self.fingerprint)

    @property
    def batch_size(self) -> int:
        """The default number of images per inference batch."""
        return CPU_BATCH_SIZE if self.device.type == "cpu" else GPU_BATCH_SIZE

    def with_text_corrections(self, corrections: Iterable[str]) -> Backbone:
        """Return a backbone that shares these weights and applies `corrections`, values of `TextCorrection`."""
        tokenizer = replace(self.text.tokenizer, corrections=tuple(map(TextCorrection, corrections)))
        if tokenizer == self.text.tokenizer:
            return self
        text_tower = copy(self.text)
        text_tower.tokenizer = tokenizer
        return replace(self, text=text_tower)

    def get_token_embeddings(self, text: str) -> Tensor:
        """Return the embeddings (tokens, text width) of `text` without special tokens, to initialize a soft prompt."""
        ids = torch.tensor(self.text.tokenizer.encode(text), dtype=torch.long, device=self.device)
        return self.text.token_embedding(ids).detach().float()

    def encode_texts(
        self,
        texts: Sequence[str],
        context: Tensor | None = None,
        edits: Sequence[Edit] = (),
        truncate: bool = False,
        indices: Tensor | None = None,
    ) -> Tensor:
        """Encode texts, differentiably in the soft prompts.

        Args:
            texts: The texts, without `context`.
            context: A soft prompt that precedes each text, in any shape that `Edit.tokens` accepts.
            edits: Deep prompts.
            truncate: Whether a text longer than the context length is truncated instead of raising `SasError`.
            indices: Shape (count,). Encode `[texts[index] for index in indices]`, without a copy to the host.

        Returns:
            Features (texts, dimension), or (groups, texts, dimension) if `context` or an edit has a group axis.
        """
        _check_edits(edits, len(self.text.blocks), "text")

        def encode(text_subset: Sequence[str]) -> Tensor:
            soft_token_count = 0 if context is None else context.shape[-2]
            sequences = tokenize_texts(self.text.tokenizer, tuple(text_subset), soft_token_count, truncate)
            with self.hardware.autocast():
                return self.text(sequences, context, edits, indices).float()

        if indices is not None:
            return encode(texts)
        if torch.is_grad_enabled():
            return self.step_text_cache.encode(encode, texts, context, edits, truncate)
        # Evaluation encodes the same texts for every image batch.
        key = self._get_text_pass_key(texts, context, edits, truncate)
        if key is None:
            return encode(texts)
        passes = self._recent_text_passes
        passes[key] = passes.pop(key) if key in passes else encode(texts)  # the most recently used entry is last
        while len(passes) > 1 and (
            len(passes) > MAX_REUSED_TEXT_PASS_COUNT
            or sum(features.numel() for features in passes.values()) > MAX_REUSED_TEXT_VALUE_COUNT
        ):
            del passes[next(iter(passes))]
        return passes[key].clone()

    def _get_text_pass_key(
        self, texts: Sequence[str], context: Tensor | None, edits: Sequence[Edit], truncate: bool
    ) -> object:
        """Return a value that identifies a text pass, or None if the pass is not deterministic."""
        trainable_weights = [weight for weight in self.text.parameters() if weight.requires_grad]
        if trainable_weights and self.text.training:  # dropout makes the features random
            return None
        tensors = [context, *(edit.tokens for edit in edits), *trainable_weights]
        tensor_hashes = [(tensor.shape, hash_tensor(tensor)) for tensor in tensors if isinstance(tensor, Tensor)]
        return (
            tuple(texts),
            truncate,
            context is None,
            tuple((edit.block, edit.insert, edit.keep) for edit in edits),
            tuple(tensor_hashes),
        )

    def trace_images(
        self,
        pixels: Tensor,
        edits: Sequence[Edit] = (),
        output_blocks: Collection[int] = (),
        frozen_states: Tensor | None = None,
    ) -> ImageTrace:
        """Return the features, the inserted tokens' final states, and the output of each of `output_blocks`.

        `frozen_states` (images, length, width) is the input of the first edited block, where the pass then starts.
        """
        _check_edits(edits, len(self.image.blocks), "image")
        with self.hardware.autocast():
            trace = self.image(pixels, edits, output_blocks, frozen_states)
        return ImageTrace(trace.features.float(), trace.prompts.float(), trace.states)

    def encode_images(self, pixels: Tensor, edits: Sequence[Edit] = ()) -> Tensor:
        """Encode `pixels` (images, 3, size, size) to features (images, dimension)."""
        if self.quantized_encoder and not edits and not pixels.requires_grad:
            return self.quantized_encoder(pixels)
        if edits or not pixels.is_cpu or torch.compiler.is_compiling() or self._has_trainable_image_weights():
            return self.trace_images(pixels, edits).features
        # A micro-batch's activations fit in the CPU cache. A trainable pass is not split: it may need checkpointing.
        return torch.cat(
            [self.trace_images(micro_batch).features for micro_batch in pixels.split(CPU_MICRO_BATCH_SIZE)]
        )

    def _has_trainable_image_weights(self) -> bool:
        return any(weight.requires_grad for weight in self.image.parameters())

    def pool_tokens(self, states: Tensor) -> Tensor:
        """Apply the image tower's pooling head to `states` (..., length, width), returning (..., dimension)."""
        with self.hardware.autocast():
            return self.image.pool(states.flatten(0, -3)).float().unflatten(0, states.shape[:-2])

    def require_image_blocks(self, purpose: str, other_fix: str = "") -> None:
        """Raise `SasError` if the image tower has no blocks. `purpose` starts the message: "MaPLe prompts"."""
        if not self.image.blocks:
            alternative = f", or {other_fix}" if other_fix else ""
            raise SasError(
                f"{purpose} the blocks of the image tower, which {self.name} does not expose. "
                f"Choose a CLIP ViT, or a SigLIP from transformers{alternative}."
            )

    def frozen_features(self, images: ImageBatch) -> Tensor:
        """Return frozen features (images, dimension): `images.features` if present, otherwise computed."""
        if images.features is not None:
            return images.features
        assert images.pixels is not None
        return self.encode_images(images.pixels)

    def load_pixel_values(self, views: Sequence[View]) -> Tensor:
        """Decode, resize and normalize `views` to (views, 3, size, size) on the device."""
        return self.preprocessing.normalize_images(self.preprocessing.load_resized_images(views), self.device)

    def iterate_pixel_values(self, views: Sequence[View]) -> Iterator[Tensor]:
        """Yield `load_pixel_values` in batches of `batch_size`, decoding ahead while the caller computes."""
        return self.preprocessing.iterate_pixel_values(views, self.batch_size, self.device)

    def embed_decoded_images(self, views: Sequence[View], pixels: Tensor) -> Tensor:
        """Return `embed_images(views)` on the CPU, computing uncached features from their decoded `pixels`."""
        keys = [view.fingerprint for view in views]
        features_by_key = self.cache.read(keys)
        if missing_indices := {key: index for index, key in enumerate(keys) if key not in features_by_key}:
            missing_features = self.encode_images(pixels[list(missing_indices.values())])
            features_by_key |= self.cache.write_batch(list(missing_indices), missing_features)
        return torch.from_numpy(np.stack([features_by_key[key] for key in keys]))

    def check_images(self, paths: Sequence[Path]) -> None:
        """Raise `SasError` listing the unreadable files. Files with a cached embedding are not decoded again."""
        keys = {path: View(path).fingerprint for path in paths if path.is_file()}
        cached_features = self.cache.read(keys.values())
        check_images(path for path in paths if keys.get(path) not in cached_features)

    def embed_images(self, views: Sequence[View], description: str = "Embedding images") -> Tensor:
        """Return frozen features (views, dimension)."""
        return precompute_embeddings(self, views, SINGLE_PROCESS, description)

    def embed_texts(self, texts: Sequence[str], truncate: bool = False) -> Tensor:
        """Return frozen features (texts, dimension). Too long a text raises `SasError` unless `truncate` is set."""
        return precompute_text_embeddings(self, texts, SINGLE_PROCESS, truncate)

    def embed_attributes(self, attributes: Sequence[str]) -> Tensor:
        """Return frozen features (attributes, dimension) of the pseudo category prompts, L2-normalized."""
        return normalize(self.embed_texts([build_pseudo_category(attribute).prompt for attribute in attributes]))


def precompute_embeddings(
    backbone: Backbone, views: Sequence[View], distributed: DistributedContext, description: str = "Embedding images"
) -> Tensor:
    """Return frozen features (view_count, dimension). The processes share the work, and each caches all results."""
    if not views:
        return torch.empty(0, backbone.dimension, device=backbone.device)

    def encode_batches(uncached_views: list[View]) -> Iterator[Tensor]:
        return map(backbone.encode_images, backbone.iterate_pixel_values(uncached_views))

    keys = [view.fingerprint for view in views]
    return backbone.cache.embed(views, keys, encode_batches, description, distributed).to(backbone.device)


def precompute_text_embeddings(
    backbone: Backbone, texts: Sequence[str], distributed: DistributedContext, truncate: bool = False
) -> Tensor:
    """Return frozen features (text_count, dimension). The processes share the work, and each caches all results."""
    if not texts:
        return torch.empty(0, backbone.dimension, device=backbone.device)

    def encode_batches(uncached_sequences: list[tuple[int, ...]]) -> Iterator[Tensor]:
        for batch in batched(uncached_sequences, TEXT_BATCH_SIZE_FACTOR * backbone.batch_size, strict=False):
            with backbone.hardware.autocast():
                features = backbone.text(batch)
            yield features.float()

    sequences = [backbone.text.tokenizer.build_input_ids(text, truncate=truncate) for text in texts]
    keys = [hash_json(ids) for ids in sequences]
    features = backbone.cache.embed(sequences, keys, encode_batches, "Embedding texts", distributed)
    return features.to(backbone.device)


def hash_tensor(tensor: Tensor) -> str:
    """Return the SHA-256 of the tensor's bytes."""
    return hashlib.sha256(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data).hexdigest()


def _check_edits(edits: Sequence[Edit], depth: int, tower: str) -> None:
    if edits and not depth:
        raise SasError("This method puts prompts in the image tower, which needs a ViT. Choose another backbone.")
    for edit in edits:
        if not 0 <= edit.block < depth:
            raise SasError(f"The method edits {tower} block {edit.block + 1} of {depth}. Lower its depth option.")
