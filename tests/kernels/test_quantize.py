import pytest
import torch

from ascend_zoo import kernels
from ascend_zoo.kernels import StaticScale
from tests.kernels.operands import assert_quantized, assert_rounded, strided


def test_static_quantizer_rounds_ties_to_even_and_saturates(dtype):
    x = torch.tensor([[0.0, 0.375, 1.125, -3.0, 500.0, -500.0]], dtype=dtype)
    y = kernels.quantize_static(x, StaticScale.of(0.75, 2.0, 6, dtype, "cpu"))
    assert y.dtype == torch.int8
    assert y.tolist() == [[2, 2, 4, -2, 127, -128]]


def test_static_scales_are_equal_when_their_rules_are():
    rules = [(0.5, 1, 8), (0.5, 1.0, 8), (0.25, 1, 8), (0.5, 2, 8), (0.5, 1, 16)]
    scales = [StaticScale.of(*rule, torch.bfloat16, "meta") for rule in rules]
    assert [scale == scales[0] for scale in scales] == [True, True, False, False, False]
    assert len(set(scales)) == 4


@pytest.mark.parametrize(
    ("scale", "offset"), [(0.0, 0), (-1.0, 0), (torch.nan, 0), (torch.inf, 0), (1.0, 0.5)]
)
def test_a_broken_static_scale_is_refused(scale, offset):
    with pytest.raises(ValueError, match="positive scale and a whole offset"):
        StaticScale.of(scale, offset, 8, torch.float16, "cpu")


def test_dynamic_quantizer_scales_each_row(dtype):
    x = strided(4, 96, dtype=dtype) * torch.tensor([[0.01], [1], [100], [0]], dtype=dtype)
    y, scale = kernels.quantize_dynamic(x)
    assert_quantized(y[:3], scale[:3], x[:3].double())
    assert scale[3] == 0
    assert not y[3].any()


@pytest.mark.parametrize("width", [48, 18432])
def test_swiglu_gates_with_the_first_half(width, dtype):
    x = strided(3, 2 * width, dtype=dtype)
    gate, up = x[:, :width].double(), x[:, width:].double()
    expected = gate / (1 + torch.exp(-gate)) * up
    assert_rounded(kernels.swiglu(x), expected, dtype)
    assert_quantized(*kernels.swiglu_quant(x), expected)
