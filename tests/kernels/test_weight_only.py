"""The limits of the products with narrow weights and of the int8 cache. tests/quantization has values."""

import pytest
import torch

from ascend_zoo import kernels
from ascend_zoo.kernels.host import LimitError
from ascend_zoo.kernels.table import ops

BF16 = torch.bfloat16


def ones(*shape, dtype=torch.int8):
    return torch.ones(shape, dtype=dtype)


def int4_product(k, n, correction):
    w, scale = kernels.int4_to_nz(ones(1, k, n // 2) * 0x11), torch.ones(1, 1, n).view(torch.int32).long()
    operands = torch.ones(1), w, scale, torch.full((1, n), correction), torch.tensor([1])
    return kernels.grouped_int4_matmul(ones(1, k) * 3, *operands, dtype=BF16)


def test_the_int4_product_is_short_by_eight_times_the_weights_sum():
    assert int4_product(64, 64, 0.0).eq((3 - 8) * 64).all()
    assert int4_product(64, 64, 8.0 * 64).eq(3 * 64).all()


@pytest.mark.parametrize(("k", "n", "limit"), [(96, 64, "64"), (64, 96, "64"), (18496, 64, "18432")])
def test_the_int4_products_sizes(k, n, limit):
    with pytest.raises(LimitError, match=limit):
        int4_product(k, n, 0.0)


def test_a_bf16_weight_only_product_wants_a_float32_bias():
    scale = ones(8, dtype=BF16)
    with pytest.raises(LimitError, match=r"bias must be torch\.float32"):
        kernels.weight_only_matmul(ones(1, 32, dtype=BF16), ones(32, 8), scale, None, scale)


@pytest.mark.parametrize(("layout", "limit"), [("BSH", "one query a sequence"), ("TND", "input_layout")])
def test_an_int8_cache_takes_no_prefill(layout, limit):
    cache = ones(1, 128, 64)
    with pytest.raises(LimitError, match=limit):
        ops.npu_fused_infer_attention_score(ones(1, 2, 64, dtype=BF16), cache, cache, input_layout=layout)
