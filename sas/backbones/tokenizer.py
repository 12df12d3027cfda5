"""A library-independent tokenizer."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property, lru_cache
from typing import Any

from sas.backbones.compilation import assume_constant_result
from sas.errors import SasError

SOFT_TOKEN = -1  # the placeholder id of a learned context vector
TOKENIZER_CACHE_SIZE = 100_000


class TextCorrection(StrEnum):
    """A step of a model's text preprocessing that its library's tokenizer omits. Model files store the values."""

    LOWERCASE = "lowercase"  # SigLIP 2 was trained on lower case, but is published with Gemma's cased tokenizer
    SPACE_AFTER_CONTEXT = "space_after_context"  # Gemma's tokenizer has other ids for the first word of a text


@dataclass(frozen=True, kw_only=True)
class Tokenizer:
    """A text encoder's vocabulary, text normalization and special tokens."""

    encode_normalized: Callable[[str], list[int]]  # normalized text to ids, without special tokens
    normalize_text: Callable[[str], str] = str
    corrections: tuple[TextCorrection, ...] = ()
    start_ids: tuple[int, ...]
    end_ids: tuple[int, ...]
    padding_id: int
    context_length: int

    def encode(self, text: str, follows_context: bool = False) -> list[int]:
        """Return the ids of `text` without special tokens. With `follows_context`, the text continues a sentence."""
        text = self.normalize_text(text.lower() if TextCorrection.LOWERCASE in self.corrections else text)
        if text and follows_context and TextCorrection.SPACE_AFTER_CONTEXT in self.corrections:
            text = f" {text}"
        return self.encode_normalized(text)

    @cached_property
    def _cached_encode(self) -> Callable[[str, bool], list[int]]:
        """Memoized `encode`. Every step repeats its texts, and on a GPU tokenizing is slower than encoding."""
        return lru_cache(TOKENIZER_CACHE_SIZE)(self.encode)

    def build_input_ids(self, text: str, soft_token_count: int = 0, truncate: bool = False) -> tuple[int, ...]:
        """Return unpadded ids: the start token, `soft_token_count` placeholders, `text` and the end token."""
        ids = self._cached_encode(text, soft_token_count > 0)
        max_token_count = self.context_length - len(self.start_ids) - soft_token_count - len(self.end_ids)
        if len(ids) > max_token_count and not truncate:
            raise SasError(
                f"'{text[:60]}...' has {len(ids)} tokens, but the backbone has room for {max_token_count}. Shorten it."
            )
        return (*self.start_ids, *[SOFT_TOKEN] * soft_token_count, *ids[:max_token_count], *self.end_ids)


@assume_constant_result
def tokenize_texts(
    tokenizer: Tokenizer, texts: tuple[str, ...], soft_token_count: int, truncate: bool
) -> tuple[tuple[int, ...], ...]:
    """Return `tokenizer.build_input_ids` of each text. `torch.compile` calls this function instead of tracing it."""
    return tuple(tokenizer.build_input_ids(text, soft_token_count, truncate) for text in texts)


def from_transformers(
    tokenizer: Any, context_length: int, normalize_text: Callable[[str], str] = str, expects_lowercase: bool = False
) -> Tokenizer:
    """Wrap a transformers tokenizer, with the corrections that it needs.

    Args:
        tokenizer: Its special ids are read from its output, because SigLIP's config lists CLIP's.
        context_length: The maximum token count, including special tokens.
        normalize_text: The normalization that the model's library applies before `tokenizer`.
        expects_lowercase: Whether the model was trained on lower-case text.
    """

    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    corrections = []
    if expects_lowercase and encode("A") != encode("a"):
        corrections.append(TextCorrection.LOWERCASE)
    if encode("a a") != encode("a") + encode("a"):
        corrections.append(TextCorrection.SPACE_AFTER_CONTEXT)
    text_ids = encode("a")
    all_ids = tokenizer("a").input_ids
    text_start = all_ids.index(text_ids[0])
    return Tokenizer(
        encode_normalized=encode,
        normalize_text=normalize_text,
        corrections=tuple(corrections),
        start_ids=tuple(all_ids[:text_start]),
        end_ids=tuple(all_ids[text_start + len(text_ids) :]),
        padding_id=tokenizer.pad_token_id,
        context_length=context_length,
    )
