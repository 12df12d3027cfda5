"""Attention kernel selection and gradient checkpointing."""

import ctypes
import platform
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

CPU_CHECKPOINTING_TOKEN_COUNT = 4096
GPU_CHECKPOINTING_TOKEN_COUNT = 16384
HAS_GLIBC = platform.libc_ver()[0] == "glibc"


def compute_attention(
    queries: Tensor, keys: Tensor, values: Tensor, head_count: int, mask: Tensor | None = None
) -> Tensor:
    """Compute multi-head attention. Inputs and output are (batch, length, width), and `mask` is additive."""
    query, key, value = (tensor.unflatten(-1, (head_count, -1)).transpose(1, 2) for tensor in (queries, keys, values))
    return compute_attention_per_head(query, key, value, mask).flatten(2)


def compute_attention_per_head(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Compute attention (batch, length, heads, head_size) from inputs (batch, heads, length, head_size)."""
    if not (query.is_cpu and query.dtype == torch.bfloat16) or torch.cpu.get_capabilities().get("amx_bf16"):
        return scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)
    # Without AMX, torch's fused bf16 kernel takes twice as long as two matmuls, and longer in the backward pass.
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    if mask is not None:
        scores += mask
    return (scores.softmax(-1) @ value).transpose(1, 2)


def get_checkpointing_threshold(device: torch.device) -> int:
    """Return the token count above which a forward pass uses gradient checkpointing."""
    return CPU_CHECKPOINTING_TOKEN_COUNT if device.type == "cpu" else GPU_CHECKPOINTING_TOKEN_COUNT


def run_with_gradient_checkpointing(function: Callable[..., Tensor], *arguments: object) -> Tensor:
    """Return `function(*arguments)`, and recompute its activations in the backward pass."""
    result = checkpoint(function, *arguments, use_reentrant=False)
    if result.is_cpu and HAS_GLIBC and not torch.compiler.is_compiling():
        # The graph's small nodes lie between the freed activations, so glibc would neither reuse nor release them.
        ctypes.CDLL(None).malloc_trim(0)
    return result
