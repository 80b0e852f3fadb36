"""Subclasses as a family outside this repository writes them, with a `forward` or a `load` of their own."""

import pytest
import torch
from torch import Tensor

from ascend_zoo.layers import Block, GroupedAttention, Layer
from ascend_zoo.models.llama import model as llama
from tests.support.engine import Engine, load
from tests.support.families import check_reload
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


class OwnMLP(Layer):
    """It uses only the documented calls of `Weights`, and keeps its tensors as plain attributes."""

    def __init__(self, hidden, width, bias):
        super().__init__()
        self.hidden, self.width = hidden, width

    def load(self, weights):
        assert not weights.holds("up_proj.bias", guess=False)
        self.gate = (weights / "gate_proj").load("weight", self.width, self.hidden)
        self.up = weights.load("up_proj.weight", self.width, self.hidden)
        self.down = weights.load("down_proj.weight", self.hidden, self.width)

    def forward(self, x):
        return (torch.nn.functional.silu(x @ self.gate.T) * (x @ self.up.T)) @ self.down.T


def test_a_layer_with_its_own_load_matches_transformers_and_reloads(monkeypatch):
    monkeypatch.setattr(llama, "MLP", OwnMLP)
    assert "model.layers.0.mlp.gate" in load(miniature("llama"))[0].state_dict()
    check_reload(miniature("llama"), miniature("llama", seed=1))
