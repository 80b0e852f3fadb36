"""The layers that families are made of, and the Batch that they read."""

from ascend_zoo.layers.attention.paged import GroupedAttention, NormedAttention, PagedAttention
from ascend_zoo.layers.base import Layer, Layers
from ascend_zoo.layers.batch import Batch
from ascend_zoo.layers.cache import PagedCache, StateCache
from ascend_zoo.layers.decoder import Block, CausalLM, Decoder
from ascend_zoo.layers.draft import Draft
from ascend_zoo.layers.embedding import Vocabulary
from ascend_zoo.layers.linear import ColumnLinear, Linear, RowLinear
from ascend_zoo.layers.mlp import MLP
from ascend_zoo.layers.moe.routing import MoE, Router
from ascend_zoo.layers.norm import AddRMSNorm, LayerNorm, RMSNorm
from ascend_zoo.layers.rope import Rope, Rotation
from ascend_zoo.parallel import Heads
from ascend_zoo.quantization import Activation

__all__ = [
    "MLP",
    "Activation",
    "AddRMSNorm",
    "Batch",
    "Block",
    "CausalLM",
    "ColumnLinear",
    "Decoder",
    "Draft",
    "GroupedAttention",
    "Heads",
    "Layer",
    "LayerNorm",
    "Layers",
    "Linear",
    "MoE",
    "NormedAttention",
    "PagedAttention",
    "PagedCache",
    "RMSNorm",
    "Rope",
    "Rotation",
    "Router",
    "RowLinear",
    "StateCache",
    "Vocabulary",
]
