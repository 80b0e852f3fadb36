"""Latent attention over every earlier token.

A decode has few queries, so it absorbs W_k into them and reads the cached latents as they are. A prefill
has many, and absorbed heads are 3.4 times as wide, so it expands the latents to keys and values instead:
first its own tokens', then its cached context's, a chunk at a time, merged by log-sum-exp.
"""

from typing import Any

import torch
from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.checkpoint import Weights
from ascend_zoo.layers import Batch, Rotation
from ascend_zoo.layers.batch import HostLengths
from ascend_zoo.layers.decoder import require_settings
from ascend_zoo.models.deepseek_v2.context import CHUNK, context_chunks
from ascend_zoo.models.deepseek_v2.mla import LatentAttention, Queries


class DeepseekV2Attention(LatentAttention):
    reads_host_lengths = True
    peak_context = CHUNK

    def __init__(self, config: Any) -> None:
        require_settings(vars(config), {"qk_nope_head_dim": 128, "v_head_dim": 128})  # the prefill operator's
        super().__init__(config)

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self.w_v_rows = weights.put(self.latents.w_v.mT.flatten(0, 1))  # [heads * value, 512]

    def attend(self, x: Tensor, queries: Queries, rope: Rotation, batch: Batch) -> Tensor:
        q_latent, q_rope = batch.widen(queries.latent), batch.widen(queries.rope)
        return batch.narrow(self.decode(q_latent, q_rope, batch, batch.host_lengths()))

    def forward(self, x: Tensor, rope: Rotation, batch: Batch) -> Tensor:
        if batch.num_decodes == len(batch.block_table):
            return super().forward(x, rope, batch)
        q, q_rope, _ = self.prolog.unabsorbed(x, rope, self.latents, batch)
        lengths = batch.host_lengths()
        split = lengths.query_ends[batch.num_decodes - 1] if batch.num_decodes else 0
        attended = self.prefill(q[split:].contiguous(), q_rope[split:], split, batch, lengths).to(x.dtype)
        if split:
            decoded = self.decode(
                kernels.head_matmul(q[:split], self.latents.w_k), q_rope[:split], batch, lengths
            )
            attended = torch.cat([kernels.head_matmul(decoded, self.latents.w_v), attended])
        return self.output(attended)

    def decode(self, q_latent: Tensor, q_rope: Tensor, batch: Batch, lengths: HostLengths) -> Tensor:
        """The leading requests' attention, [their tokens, heads, 512]."""
        return kernels.absorbed_attention(
            q_latent,
            q_rope,
            *self.latents.pages,
            mask=batch.causal_mask,
            block_table=batch.block_table[: batch.num_decodes],
            query_ends=lengths.query_ends[: batch.num_decodes],
            kv_lengths=lengths.kv_lengths[: batch.num_decodes],
            scale=self.scale,
        )

    def prefill(self, q: Tensor, q_rope: Tensor, split: int, batch: Batch, lengths: HostLengths) -> Tensor:
        """The attention of the step's tokens from `split` on, [those tokens, heads, value]."""
        ends = [end - split for end in lengths.query_ends[batch.num_decodes :]]
        out, lse = kernels.packed_attention(
            q,
            q_rope,
            *self.expand(batch.slot_mapping[split:]),
            mask=batch.causal_mask,
            query_ends=ends,
            key_ends=ends,
            scale=self.scale,
        )
        if context_chunks not in batch.scratch:
            batch.scratch[context_chunks] = context_chunks(batch, lengths)
        for rows, slots, query_ends, key_ends, void in batch.scratch[context_chunks]:
            more, more_lse = kernels.packed_attention(
                q[rows],
                q_rope[rows],
                *self.expand(slots),
                mask=None,
                query_ends=query_ends,
                key_ends=key_ends,
                scale=self.scale,
            )
            out = out.float()
            kernels.merge_attention((out[rows], lse[rows]), (more, more_lse.masked_fill(void, -torch.inf)))
        return out

    def expand(self, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Cached tokens as keys [S, heads, nope], rotary keys [S, 1, 64] and values [S, heads, value]."""
        latents = self.latents
        c = latents.content.pages.flatten(0, 2).index_select(0, slots)
        k, v = (
            kernels.linear(c, weight).unflatten(1, (len(latents.w_k), -1))
            for weight in (latents.w_k.flatten(0, 1), self.w_v_rows)
        )
        return k, latents.rotary.pages.flatten(0, 1).index_select(0, slots), v
