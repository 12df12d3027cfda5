"""Reuse of text features between the base loss and the local loss of one training step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from sas.backbones.edits import Edit
from sas.utils.tensors import to_device


class StepTextFeatureCache:
    """Stores the first text pass of each set of soft prompts, with its autograd graph, for one step."""

    def __init__(self) -> None:
        self._passes: dict[object, tuple[list[str], Tensor]] | None = None

    @contextmanager
    def enable(self) -> Iterator[None]:
        """Reuse features inside the `with` block, in which no parameter may change."""
        self._passes = {}
        try:
            yield
        finally:
            self._passes = None

    def encode(
        self,
        encode: Callable[[Sequence[str]], Tensor],
        texts: Sequence[str],
        context: Tensor | None,
        edits: Sequence[Edit],
        truncate: bool,
    ) -> Tensor:
        """Return `encode(texts)`, computing only uncached texts. The other arguments identify the pass."""
        # Only a parameter is the same object in both calls, and only (slots, width) is the same for every text.
        prompts = [context, *(edit.tokens for edit in edits)]
        if self._passes is None or not all(isinstance(prompt, nn.Parameter) and prompt.ndim == 2 for prompt in prompts):
            return encode(texts)
        key = truncate, *map(id, prompts), *((edit.block, edit.insert, edit.keep) for edit in edits)
        if key not in self._passes:
            features = encode(texts)
            self._passes[key] = list(texts), features.clone()  # the caller may modify `features` in place
            return features
        cached_texts, features = self._passes[key]
        text_indices = {text: index for index, text in enumerate(cached_texts)}
        if missing_texts := [text for text in texts if text not in text_indices]:
            text_indices |= {text: index for index, text in enumerate(missing_texts, len(cached_texts))}
            features = torch.cat([features, encode(missing_texts)])
        return features.index_select(0, to_device([text_indices[text] for text in texts], features.device))
