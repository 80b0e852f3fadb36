"""Dense causal attention over a paged cache, for prefill, decode and any mix of them."""

from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.layers.base import Layer
from ascend_zoo.layers.batch import Batch
from ascend_zoo.layers.cache import PagedCache


class PagedAttention(Layer):
    reads_host_lengths = True

    def __init__(self, kv_heads: int, head_size: int) -> None:
        super().__init__()
        self.keys, self.values = PagedCache(kv_heads, head_size), PagedCache(kv_heads, head_size)
        self.scale = head_size**-0.5

    def forward(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        """softmax(q·kᵀ / √size)·v: [T, heads, size] each, to [T, heads * size]."""
        kernels.write_kv(k, v, self.keys.pages, self.values.pages, batch.slots)
        query_ends, kv_lengths = batch.host_lengths()
        attended = kernels.paged_attention(
            batch.widen(q),
            self.keys.pages,
            self.values.pages,
            mask=batch.causal_mask,
            block_table=batch.block_table,
            query_ends=query_ends,
            kv_lengths=kv_lengths,
            scale=self.scale,
        )
        return batch.narrow(attended).flatten(1)
