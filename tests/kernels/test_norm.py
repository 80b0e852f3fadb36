import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from ascend_zoo import kernels
from tests.kernels.operands import assert_quantized, assert_rounded, strided

EPS = 0.25  # large, so that a default in its place shows


def reference(x, weight, bias=None):
    norm = LlamaRMSNorm(len(weight), EPS).requires_grad_(False)
    norm.weight.copy_(weight)
    return norm(x.float()) + (0 if bias is None else bias)


@pytest.mark.parametrize("shape", [(5, 96), (5, 3, 64)])
def test_norms_match_transformers(shape, dtype):
    x, residual = strided(*shape, dtype=dtype), strided(*shape, dtype=dtype)
    weight = torch.randn(shape[-1]).to(dtype)
    assert_rounded(kernels.rms_norm(x, weight, EPS), reference(x, weight), dtype)

    y, total = kernels.add_rms_norm(x, residual, weight, EPS)
    assert total.equal(x + residual)
    assert_rounded(y, reference(x + residual, weight), dtype)


@pytest.mark.parametrize("biased", [False, True])
def test_quantizing_norms_add_the_bias_before_they_quantize(biased, dtype):
    x, residual = torch.randn(2, 9, 96).to(dtype)
    weight, bias = torch.randn(96).to(dtype), torch.randn(96).to(dtype) if biased else None
    expected = reference(x + residual, weight, bias)

    y, scale, total = kernels.add_rms_norm_dynamic_quant(x, residual, weight, bias, EPS)
    assert_quantized(y, scale, expected)
    assert total.equal(x + residual)

    rule = kernels.StaticScale.of(3 / 128, -7, 96, dtype, "cpu")
    y, total = kernels.add_rms_norm_quant(x, residual, weight, bias, rule, EPS)
    assert (y - (expected / rule.scale - 7).clamp(-128, 127)).abs().max() < 0.501
    assert total.equal(x + residual)
