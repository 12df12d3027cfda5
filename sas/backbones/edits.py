"""Deep prompts: tokens that a method inserts or replaces at the input of a transformer block."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Edit:
    """Writes `tokens` to the prompt slots at the input of the block with the zero-based index `block`.

    The slots follow the start token of a text, and the last patch of an image. They get no position embedding.
    `insert` makes new slots. Otherwise the slots become `keep * old + (1 - keep) * tokens`.

    Shapes: (slots, width) for the whole batch, or (batch, slots, width) per text or image. Texts also take
    (groups, 1 or texts, slots, width), which encodes every text once per group. For images, `tokens` may be a
    function of the states (images, length, width) that are about to enter the block.
    """

    block: int
    tokens: Tensor | Callable[[Tensor], Tensor]
    insert: bool = False
    keep: float = 0.0

    def apply(self, states: Tensor, start: int | None) -> Tensor:
        """Return `states` (..., length, width) edited at position `start`, or at the end if `start` is None."""
        tokens = self.tokens(states) if callable(self.tokens) else self.tokens
        replaced_count = 0 if self.insert else tokens.shape[-2]
        start = states.shape[-2] - replaced_count if start is None else start
        tokens = tokens.to(states.dtype).expand(*states.shape[:-2], -1, -1)
        if self.keep:
            tokens = torch.lerp(tokens, states[..., start : start + replaced_count, :], self.keep)
        return torch.cat([states[..., :start, :], tokens, states[..., start + replaced_count :, :]], dim=-2)
