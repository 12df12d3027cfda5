"""The text encoder's forward pass, with soft prompts, edits, sequence packing and chunking."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from sas.backbones.edits import Edit
from sas.backbones.ops import get_checkpointing_threshold, run_with_gradient_checkpointing
from sas.backbones.sequence_packing import plan_packing
from sas.backbones.token_batch import TokenBatch, build_token_batch
from sas.backbones.tokenizer import Tokenizer


class TextTower(nn.Module):
    """Runs a library's text transformer block by block.

    `mask_argument` is the name of the blocks' attention mask parameter. See `ImageTower` for `run_last_block`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        token_embedding: nn.Embedding,
        positions: nn.Parameter,
        blocks: nn.ModuleList,
        final_norm: nn.Module,
        projection: nn.Module,
        causal: bool,
        mask_argument: str,
        run_last_block: Callable[[nn.Module, Tensor, Tensor], Tensor],
    ) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self.token_embedding = token_embedding
        self.positions = positions
        self.blocks = blocks
        self.final_norm = final_norm
        self.projection = projection
        self.causal = causal
        self.mask_argument = mask_argument
        self.run_last_block = run_last_block
        self.width = token_embedding.embedding_dim

    def forward(
        self,
        sequences: Sequence[tuple[int, ...]],
        context: Tensor | None = None,
        edits: Sequence[Edit] = (),
        indices: Tensor | None = None,
    ) -> Tensor:
        """Encode token ids. See `Backbone.encode_texts` for the other arguments and the result."""
        if not self.causal:  # padding is attended to, so it is part of the text
            padding = (self.tokenizer.padding_id,) * self.tokenizer.context_length
            sequences = [ids + padding[len(ids) :] for ids in sequences]
        tokens = build_token_batch(tuple(sequences), self.positions.device)
        if indices is not None:
            tokens = tokens.select(indices)
        text_count = len(tokens.lengths)
        tensors = [context, *(edit.tokens for edit in edits)]
        group_counts = [len(tensor) for tensor in tensors if isinstance(tensor, Tensor) and tensor.ndim == 4]
        group_count = max(group_counts, default=1)

        # Large inputs run in chunks with gradient checkpointing, which bounds activation memory.
        max_token_count = get_checkpointing_threshold(self.positions.device)
        prefix_length = self._get_prefix_length(tokens, context) if self.causal else 0
        tokens_per_text = sum(tokens.lengths) / text_count - prefix_length
        texts_per_chunk = min(text_count, max(1, int(max_token_count / tokens_per_text)))
        groups_per_chunk = max(1, int(max_token_count / (prefix_length + tokens_per_text * texts_per_chunk)))
        uses_checkpointing = torch.is_grad_enabled() and (
            texts_per_chunk < text_count or groups_per_chunk < group_count
        )

        def encode_chunk(group_range: slice, text_range: slice) -> Tensor:
            arguments = (
                tokens.get_range(text_range),
                None if context is None else _slice_prompt(context, group_range, text_range),
                [replace(edit, tokens=_slice_prompt(edit.tokens, group_range, text_range)) for edit in edits],
                len(range(group_count)[group_range]),
            )
            return (
                run_with_gradient_checkpointing(self._encode_chunk, *arguments)
                if uses_checkpointing
                else self._encode_chunk(*arguments)
            )

        text_ranges = _split_range(text_count, texts_per_chunk)
        features = torch.cat(
            [
                torch.cat([encode_chunk(group_range, text_range) for text_range in text_ranges], dim=1)
                for group_range in _split_range(group_count, groups_per_chunk)
            ]
        )
        return features if group_counts else features[0]

    def _encode_chunk(
        self, tokens: TokenBatch, context: Tensor | None, edits: Sequence[Edit], group_count: int
    ) -> Tensor:
        device = self.positions.device
        start = len(self.tokenizer.start_ids)
        states = self.token_embedding(tokens.ids).expand(group_count, -1, -1, -1)
        if context is not None:
            states = Edit(0, context).apply(states, start)
        states = states + self.positions[: tokens.ids.shape[1]]

        lengths = tokens.lengths
        prefix_length = self._get_prefix_length(tokens, context)
        full_block_count = len(self.blocks) if self.causal else len(self.blocks) - 1
        edited_blocks = sorted({0, *(edit.block for edit in edits)})
        for first_block, stop_block in zip(edited_blocks, [*edited_blocks[1:], full_block_count], strict=True):
            for edit in (edit for edit in edits if edit.block == first_block):
                previous_length = states.shape[-2]
                states = edit.apply(states, start)
                inserted_count = states.shape[-2] - previous_length
                if inserted_count:
                    lengths = tuple(length + inserted_count for length in lengths)
                prefix_length = start if _is_per_text(edit.tokens) else prefix_length + inserted_count
            states = self._run_blocks(states, range(first_block, stop_block), lengths, prefix_length)

        last_positions = tokens.end_positions + (lengths[0] - tokens.lengths[0])
        if self.causal:
            pooled_states = states[:, torch.arange(len(lengths), device=device), last_positions]
        else:  # all texts pool the same position, so the last block computes only that token
            pooled_states = self.run_last_block(self.blocks[-1], states.flatten(0, 1), last_positions[:1]).view(
                group_count, len(lengths), -1
            )
        return self.projection(self.final_norm(pooled_states))

    def _run_blocks(self, states: Tensor, block_indices: range, lengths: tuple[int, ...], prefix_length: int) -> Tensor:
        """Apply the blocks at `block_indices` to `states` (groups, texts, max_length, width)."""
        group_count = len(states)
        mask = None
        if self.causal:
            packing = plan_packing(lengths, prefix_length, states.device)
            states = packing.pack(states)
            mask = packing.mask.repeat(group_count, 1, 1, 1)
        states = states.flatten(0, 1)
        for index in block_indices:
            states = self.blocks[index](states, **{self.mask_argument: mask})
        states = states.unflatten(0, (group_count, -1))
        return packing.unpack(states) if self.causal else states

    def _get_prefix_length(self, tokens: TokenBatch, context: Tensor | None) -> int:
        """Count the leading tokens whose states are equal for all texts, excluding any last token."""
        return len(self.tokenizer.start_ids) if _is_per_text(context) else tokens.prefix_length


def _is_per_text(tokens: object) -> bool:
    return isinstance(tokens, Tensor) and tokens.ndim >= 3 and tokens.shape[-3] > 1


def _slice_prompt(tokens: object, group_range: slice, text_range: slice) -> Tensor:
    """Select a chunk of `tokens`, leaving broadcast axes unchanged."""
    if not isinstance(tokens, Tensor):
        raise TypeError("A text edit takes a tensor; only image edits may be functions of the states.")
    if tokens.ndim == 4 and len(tokens) > 1:
        tokens = tokens[group_range]
    return tokens[..., text_range, :, :] if _is_per_text(tokens) else tokens


def _split_range(count: int, chunk_size: int) -> list[slice]:
    return [slice(start, start + chunk_size) for start in range(0, count, chunk_size)]
