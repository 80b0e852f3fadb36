"""DeepSeek V4's attention: every head reads the last tokens, and compressed entries for those before.

One row of 512 values is both key and value. Compressed Sparse Attention has an entry for every 4 tokens, of
which an indexer picks index_topk. Heavily Compressed Attention has one for every 128, and reads them all.
"""

from typing import Any

import torch
from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.checkpoint import Weights
from ascend_zoo.kernels.limits import MLA_HEADS
from ascend_zoo.layers import ColumnLinear, Layer, Linear, RMSNorm, Rotation, RowLinear
from ascend_zoo.layers.attention.compressed import (
    EntryCache,
    ProjectionCache,
    Slots,
    WindowCache,
    as_rotary_queries,
)
from ascend_zoo.layers.lora import LowRankByHead, takes_adapters
from ascend_zoo.parallel import Group
from ascend_zoo.quantization import Shard
from ascend_zoo.quantization.dequantize import read_float

SLIDING, SPARSE, HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
RATIOS = {SPARSE: 4, HEAVY: 128}


def cached_tokens(config: Any) -> int:
    """How far back a token needs uncompressed rows: for its window, or for an unfinished entry."""
    return max(config.sliding_window, *RATIOS.values())


class Compressor(Layer):
    """entry = rope(norm(Σ softmax(gate(x) + position_bias) · kv(x))), with a softmax for each channel.

    Sparse attention's entries overlap: the projections are twice as wide, and an entry pools the first half
    of the previous four tokens' channels with the second half of its own four's.
    """

    def __init__(self, config: Any, kind: str, size: int) -> None:
        super().__init__()
        self.ratio, self.parts, self.size = RATIOS[kind], 2 if kind == SPARSE else 1, size
        width = self.parts * size
        self.kv_gate = Linear(config.hidden_size, {"kv_proj": width, "gate_proj": width})
        self.kv_norm = RMSNorm(size, config.rms_norm_eps)
        self.recent_kv = ProjectionCache(self.ratio, self.parts, size, cached_tokens(config))
        self.recent_gates = ProjectionCache(self.ratio, self.parts, size, cached_tokens(config))
        self.entries = EntryCache(self.ratio, size)

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self.kv_norm.lora = None  # its rows are entries, and adapters are chosen by token
        bias = weights.read("position_bias", self.ratio, self.parts * self.size)
        self.position_bias = weights.put(torch.cat(bias.split(self.size, 1)), torch.float32)

    def compress(self, x: Tensor, rope: Rotation, slots: Slots) -> None:
        """Cache the entries that these tokens complete."""
        kv, gates = self.kv_gate.parts(x)
        kv, gates = self.recent_kv(kv, slots), self.recent_gates(gates, slots) + self.position_bias
        if self.parts > 1:  # the first entry has no tokens before its own
            gates += self.recent_gates.sources(slots).mask[..., None]
        pooled = gates.softmax(1).mul_(kv).sum(1, keepdim=True).to(x.dtype)
        entries, _ = slots.entry_rotation(self.ratio, rope).trailing(self.kv_norm(pooled))
        self.entries.write(entries[:, 0], slots)


class HeadWeights(Layer):
    """The indexer's w, under transformers' name for it."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.weights_proj = Linear(config.hidden_size, config.index_n_heads)


class Indexer(Compressor):
    """Token t keeps the index_topk entries with the highest I[t, s] = Σₕ w[t, h]·relu(q[t, h]·k[s]).

    Its keys are smaller entries of its own. The paper's positive factors on the sum change no ranking.
    """

    def __init__(self, config: Any) -> None:
        super().__init__(config, SPARSE, config.index_head_dim)
        self.index_topk = config.index_topk
        self.q_b_proj = Linear(config.q_lora_rank, config.index_n_heads * self.size)
        self.scorer = HeadWeights(config)

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self.ranks = weights.mesh.tp

    def forward(self, x: Tensor, q_latent: Tensor, rope: Rotation, slots: Slots) -> Tensor:
        self.compress(x, rope, slots)
        q, _ = rope.trailing(self.q_b_proj(q_latent).unflatten(1, (-1, self.size)))
        return self.entries.topk(q, self.scorer.weights_proj(x), self.index_topk, slots, self.ranks)


class AttentionCompressor(Compressor):
    def __init__(self, config: Any, kind: str) -> None:
        super().__init__(config, kind, config.head_dim)
        self.indexer = Indexer(config) if kind == SPARSE else None

    def forward(self, x: Tensor, q_latent: Tensor, rope: Rotation, slots: Slots) -> Tensor:
        """The cache rows of the entries that each token attends to."""
        self.compress(x, rope, slots)
        return self.entries.rows_of(self.indexer(x, q_latent, rope, slots) if self.indexer else None, slots)


class GroupedOutput(RowLinear):
    """o_b_proj, which reads `groups` results of o_a_proj. TP ranks that split a group each read all of it."""

    def __init__(self, groups: int, rank: int, outputs: int) -> None:
        super().__init__(groups * rank, outputs)
        self.rank = rank

    def split(self, ranks: Group, outputs: int) -> tuple[slice, slice]:
        return slice(0, outputs), ranks.share(self.inputs, self.rank)


class Attention(Layer):
    peak_context = 1 << 30  # a prefill lists all entries for each token, so the longest takes the most

    def __init__(self, config: Any, kind: str) -> None:
        super().__init__()
        self.heads, self.head_dim, self.groups = config.num_attention_heads, config.head_dim, config.o_groups
        self.scale, self.eps = self.head_dim**-0.5, config.rms_norm_eps
        self.q_a_kv = Linear(config.hidden_size, {"q_a_proj": config.q_lora_rank, "kv_proj": self.head_dim})
        self.q_a_norm = RMSNorm(config.q_lora_rank, self.eps)
        self.q_b_proj = ColumnLinear(config.q_lora_rank, self.heads * self.head_dim, unit=self.head_dim)
        self.kv_norm = RMSNorm(self.head_dim, self.eps)
        self.compressor = None if kind == SLIDING else AttentionCompressor(config, kind)
        entries = self.compressor.entries if self.compressor else None
        self.window = WindowCache(config.sliding_window, cached_tokens(config), entries)
        self.o_b_proj = GroupedOutput(self.groups, config.o_lora_rank, config.hidden_size)

    def load(self, weights: Weights) -> None:
        ranks = weights.mesh.tp
        if self.heads / ranks.size not in MLA_HEADS or (
            self.groups % ranks.size and ranks.size % self.groups
        ):
            raise ValueError(
                f"{self.heads} heads in {self.groups} groups do not split over {ranks.size} ranks, each with "
                "a power of two of heads; choose another --tensor-parallel-size"
            )
        super().load(weights)
        sinks = weights.read("sinks", self.heads, index=(ranks.share(self.heads),))
        self.sinks = weights.put(as_rotary_queries(sinks, self.scale, weights.dtype))
        self.ones = weights.put(torch.ones(self.head_dim), weights.dtype)
        # o_a_proj is one matrix for each group of heads. A rank may have only some heads of its one group.
        outputs, rank, sharers = self.o_b_proj.inputs, self.o_b_proj.rank, max(ranks.size // self.groups, 1)
        inputs = self.heads // self.groups * self.head_dim
        own = ranks.share(outputs, rank), Group(ranks.rank % sharers, sharers).share(inputs)
        shard = Shard(weights / "o_a_proj", outputs, inputs, *own)
        self.o_a = weights.put(read_float(shard).unflatten(0, (-1, rank)).mT, weights.dtype)
        self.o_a_lora = LowRankByHead(shard) if takes_adapters(shard.weights) else None

    def forward(self, x: Tensor, rope: Rotation, slots: Slots) -> Tensor:
        q_latent, kv = self.q_a_kv.parts(x)
        q_latent = self.q_a_norm(q_latent)
        q = kernels.rms_norm(self.q_b_proj.heads(q_latent)[0], self.ones, self.eps)
        q, kv = rope.trailing(q, self.kv_norm(kv)[:, None])
        self.window.write(kv[:, 0], slots)
        entries = self.compressor(x, q_latent, rope, slots) if self.compressor else None
        attended = self.window.attend(q, self.sinks, entries, slots, self.scale)
        # The values were rotated, being keys too. Rotating back leaves only their relative positions.
        attended, _ = rope.trailing(attended, inverse=True)
        attended = attended.view(len(x), len(self.o_a), -1)
        grouped = kernels.head_matmul(attended, self.o_a)
        if self.o_a_lora:
            grouped += self.o_a_lora.of_heads(attended)
        return self.o_b_proj(grouped.flatten(1))
