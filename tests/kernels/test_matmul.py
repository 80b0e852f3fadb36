import struct

import pytest
import torch

from ascend_zoo import kernels
from tests.kernels.operands import assert_rounded, int8, strided


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("biased", [False, True])
def test_linear_rounds_once(tokens, biased, dtype):
    x, weight = strided(tokens, 1100, dtype=dtype), torch.randn(600, 1100).to(dtype)
    bias = torch.randn(600).to(dtype) if biased else None
    expected = x.double() @ weight.double().T + (bias if biased else 0)
    assert_rounded(kernels.linear(x, weight, bias), expected, dtype)


def test_static_product_adds_its_bias_before_the_scale(dtype):
    x, weight, scale = int8(5, 1100), int8(1100, 300), torch.rand(300) / 1000
    bias = torch.randint(-100_000, 100_000, (300,), dtype=torch.int32)
    encoded = kernels.matmul_scale(scale, dtype, per_token=False)
    y = kernels.int8_matmul(x, kernels.to_nz(weight), encoded, bias=bias, dtype=dtype)
    assert_rounded(y, (x.double() @ weight.double() + bias) * scale, dtype)


def test_dynamic_product_adds_its_bias_after_the_scales(dtype):
    x, weight, bias = int8(5, 64), int8(64, 96), torch.randn(96).to(dtype)
    scale, token_scale = torch.rand(96) / 100, torch.rand(5) / 100
    encoded = kernels.matmul_scale(scale, dtype, per_token=True)
    y = kernels.int8_matmul(
        x, kernels.to_nz(weight), encoded, token_scale=token_scale, bias=bias, dtype=dtype
    )
    assert_rounded(y, x.double() @ weight.double() * scale * token_scale[:, None] + bias, dtype)


def test_int8_sums_are_exact_beyond_the_range_of_float32():
    x, weight = torch.randint(100, 128, (2, 7168), dtype=torch.int8), int8(7168, 32).abs().clamp(min=100)
    x[1] = x[0]
    bias = (3 - x[0].long() @ weight.long()).int()
    y = kernels.int8_matmul(x, kernels.to_nz(weight), torch.ones(32), bias=bias, dtype=torch.bfloat16)
    assert y.eq(3).all()


def test_static_fp16_scales_are_float32_bits_rounded_to_what_the_hardware_reads():
    scales = torch.tensor([0.375, 1 + 2**-10 - 2**-20, -2.0])
    expected = list(struct.unpack("3I", struct.pack("3f", 0.375, 1 + 2**-10, -2.0)))
    assert kernels.matmul_scale(scales, torch.float16, per_token=False).tolist() == expected
    assert kernels.matmul_scale(scales.to("meta"), torch.float16, per_token=False).dtype == torch.int64


@pytest.mark.parametrize(("heads", "k", "n"), [(3, 128, 512), (128, 512, 16)])
def test_head_matmul_gives_each_head_its_own_matrix(heads, k, n, dtype):
    x, w = strided(4, heads, k, dtype=dtype), torch.randn(heads, k, n).to(dtype)
    expected = torch.stack([x[:, head].double() @ w[head].double() for head in range(heads)], 1)
    assert_rounded(kernels.head_matmul(x, w), expected, dtype)
