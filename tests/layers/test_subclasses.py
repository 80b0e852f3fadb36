"""A subclass with a `forward` of its own must get floats from the norm, not another layer's int8."""

import pytest
from torch import Tensor

from ascend_zoo.layers import Block, GroupedAttention
from ascend_zoo.models.llama import model as llama
from tests.support.engine import Engine, load
from tests.support.miniatures import miniature


class Mixin:
    def forward(self, x, rope, batch):
        assert isinstance(x, Tensor)
        return super().forward(x, rope, batch)


class SecondReader(Mixin, GroupedAttention):
    pass


class ParallelBlock(Block):
    def forward(self, x, residual, rope, batch):
        normed, residual = self.input_layernorm(x, residual)
        assert isinstance(normed, Tensor)
        return self.self_attn(normed, rope, batch) + self.mlp(normed), residual


@pytest.mark.parametrize(("name", "own"), [("GroupedAttention", SecondReader), ("Block", ParallelBlock)])
def test_a_new_forward_gets_floats_under_static_w8a8(monkeypatch, name, own):
    monkeypatch.setattr(llama, name, own)
    (job,) = Engine(*load(miniature("llama", "w8a8"))).generate([[5, 6, 7]], 2)
    assert len(job.output) == 2


def test_a_subclass_that_keeps_forward_keeps_the_fused_norm():
    assert type("Renamed", (GroupedAttention,), {}).readers == ("qkv",)
