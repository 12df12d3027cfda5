import math

import pytest
import torch
from torch.testing import assert_close

from sas.backbones.ops import compute_attention


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("has_amx", [False, True])
def test_compute_attention_in_bf16_matches_fp32_values_and_gradients(masked, has_amx, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": has_amx})
    *inputs, output_gradient = torch.randn(4, 2, 9, 24, generator=torch.Generator().manual_seed(0)).bfloat16()
    mask = torch.full((9, 9), -math.inf).triu(1) if masked else None
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs]
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            output = compute_attention(*leaves, head_count=3, mask=mask)
        assert output.dtype == dtype
        results.append([output, *torch.autograd.grad(output, leaves, output_gradient.to(dtype))])
    assert_close(*results, atol=0.03, rtol=0, check_dtype=False)
