"""Works out which bytes of other ranks' caches make up a request's blocks in this rank's cache.

Caches are matched by layer name, heads by their number in the whole model, and pages by their position in
the prompt. So the two sides may differ in TP size, pipeline stages and block size.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ascend_zoo import kernels
from ascend_zoo.kernels import BLOCK_SIZE
from ascend_zoo.layers.cache import PackedCache
from ascend_zoo.parallel import Group
from ascend_zoo.runtime.cache.kv_cache import KVCache, blocks_for
from ascend_zoo.runtime.device import Device

STAGING_BYTES = 128 << 20
ZEROED_AT_ONCE = 128  # pages
Blocks = Sequence[Sequence[int]]  # a request's block ids in each cache group
Reads = dict[str, list[np.ndarray]]  # for each peer, results of `merge`
Landed = list[tuple[str, np.ndarray, list[Tensor]]]  # a pool's name, its pages, and their staged heads


class Pool(NamedTuple):
    """One layer's cache on one rank: consecutive pages, each [rows, heads, head_bytes]."""

    kind: str  # of its group
    group: int
    format: str  # all that must be equal on the two sides, in words
    address: int
    pages_per_block: int
    rows: int
    first_head: int
    heads: int
    head_bytes: int
    is_packed: bool = False  # the other pages of a block are other caches'

    @property
    def page_bytes(self) -> int:
        return self.rows * self.heads * self.head_bytes

    @property
    def head_range(self) -> range:
        return range(self.first_head, self.first_head + self.heads)

    def pages(self, blocks: Blocks) -> np.ndarray:
        """The pages of a request's blocks, in order. States and packed caches use only a block's first."""
        used = 1 if self.kind == "state" or self.is_packed else self.pages_per_block
        return (np.array(blocks[self.group])[:, None] * self.pages_per_block + np.arange(used)).ravel()


def describe(caches: KVCache, tp: Group) -> dict[str, Pool]:
    """This rank's pools, by layer name. Before the cache is allocated, their addresses are 0."""
    pools = {}
    for number, group in enumerate(caches.groups):
        if group.kind not in ("full", "sliding_window", "state"):
            raise ValueError(
                f"Disaggregation cannot transfer a cache of the kind {group.kind}; "
                "serve this model without a Mooncake connector."
            )
        pages_per_block = caches.stride if group.kind == "state" else caches.block_size // BLOCK_SIZE
        for layer in group.layer_names:
            packed = caches.packed.get(layer)
            for name, memory, format, heads, rows, page_bytes in tensors_of(caches, layer):
                own = range(heads)[tp.share(heads)]
                pools[name] = Pool(
                    kind=group.kind,
                    group=number,
                    format=format.replace("torch.", ""),
                    address=0 if memory is None else memory.data_ptr(),
                    pages_per_block=packed.stride if packed else pages_per_block,
                    rows=rows,
                    first_head=own.start,
                    heads=len(own),
                    head_bytes=page_bytes // (rows * len(own)),
                    is_packed=packed is not None,
                )
    return pools


def tensors_of(caches: KVCache, layer: str) -> Iterator[tuple[str, Tensor | None, str, int, int, int]]:
    """Each one's name, memory, format and heads in the whole model, and a page's rows and bytes."""
    if (cache := caches.paged.get(layer)) is not None:
        tokens = cache.rows if isinstance(cache, PackedCache) else BLOCK_SIZE
        order, rows = ("NZ", 1) if cache.is_nz else ("ND", tokens)
        format = f"{cache.heads} heads of {cache.size} in {cache.spec.dtype}, {order}"
        yield (
            layer,
            getattr(cache, "pages", None),
            format,
            cache.heads,
            rows,
            tokens * cache.spec.row_bytes,
        )
        return
    state = caches.states[layer]
    for part, spec, rows in ("matrices", caches.matrix, 1), ("tails", caches.tail, caches.tail.row_shape[0]):
        format = f"{state.key_heads} key heads in {spec.dtype}"
        yield f"{layer}.{part}", getattr(state, part, None), format, state.key_heads, rows, spec.row_bytes


class Source(NamedTuple):
    """A remote pool, and the heads to take from it."""

    peer: str
    pool: Pool
    heads: range

    def offset_in(self, pool: Pool) -> int:
        return (self.heads.start - pool.first_head) * pool.head_bytes

    def offsets(self, pool: Pool, pages: np.ndarray, rows: int) -> np.ndarray:
        """Where the heads start in each row of the pages of `pool`, which may be local or remote."""
        starts = (pages[:, None] * rows + np.arange(rows)) * (pool.page_bytes // rows)
        return self.offset_in(pool) + starts.ravel()


def find_sources(
    own: Mapping[str, Pool], peers: Mapping[str, Mapping[str, Pool]], rank: int
) -> dict[str, list[Source]]:
    """Where each pool's heads are. `rank` spreads readers over the peers that hold the same head.

    A draft layer that the peers lack has no source.
    """
    sources: dict[str, list[Source]] = {}
    for name, pool in own.items():
        theirs = {peer: pools[name] for peer, pools in peers.items() if name in pools}
        sources[name], head = [], pool.first_head
        if not theirs and name.startswith("draft."):
            continue
        for other in theirs.values():
            if (other.kind, pool.kind) == ("sliding_window", "full"):
                raise ValueError(
                    f"its cache {name} keeps only a sliding window, and this one every token; "
                    "give both the same --max-model-len and --speculative-config"
                )
            if (other.format, other.rows, other.head_bytes) != (pool.format, pool.rows, pool.head_bytes):
                raise ValueError(f"its cache {name} has {other.format}, and this one {pool.format}")
        while head < pool.head_range.stop:
            if not (holders := [peer for peer, other in theirs.items() if head in other.head_range]):
                raise ValueError(f"it has no cache {name}")
            other = theirs[peer := holders[rank % len(holders)]]
            heads = range(head, head := min(other.head_range.stop, pool.head_range.stop))
            sources[name].append(Source(peer, other, heads))
    return sources


def new_reads() -> Reads:
    return defaultdict(list)


def merge(local: np.ndarray, remote: np.ndarray, length: int) -> np.ndarray:
    """Rows of (local, remote, length), in which pieces that are neighbours on both sides are one."""
    firsts = np.flatnonzero(np.r_[True, (np.diff(local) != length) | (np.diff(remote) != length)])
    return np.c_[local[firsts], remote[firsts], np.diff(firsts, append=len(local)) * length]


class Pages(NamedTuple):
    """The pages of one pool that a transfer fills, and the remote pages that they come from."""

    name: str
    local: np.ndarray
    remote: np.ndarray


def staging_bytes(caches: KVCache) -> int:
    """Room for whole pages of ranks that hold other heads. Latent attention and NZ pages need none."""
    pages = [
        BLOCK_SIZE * cache.heads * cache.size * cache.spec.dtype.itemsize
        for cache in caches.paged.values()
        if cache.heads > 1 and not cache.is_nz
    ]
    longest = blocks_for(caches.options.max_length) * sum(pages)
    return max(min(longest, STAGING_BYTES), 2 * max(pages, default=0))


class Fetch:
    """What one request needs: `direct` reads into the cache, pages to stage, and pages to zero."""

    def __init__(
        self,
        pools: Mapping[str, Pool],
        sources: Mapping[str, list[Source]],
        local: Blocks,
        remote: Blocks,
        tokens: range,
    ) -> None:
        """`remote` starts at the prompt's first token, and `local` at the first of `tokens`.

        In a sliding window's group, `local` has only the last blocks, and `remote` has 0 for the freed ones.
        """
        self.pools, self.sources, self.direct = pools, sources, new_reads()
        self.staged: list[Pages] = []
        self.relative: dict[tuple[Pool, Pool, range], np.ndarray] = {}
        self.unwritten: dict[str, np.ndarray] = {}  # these may hold stale NaN, which no mask hides
        wanted = slice(tokens.start // BLOCK_SIZE, blocks_for(tokens.stop))
        known: dict[tuple[int, ...], tuple[np.ndarray, ...]] = {}  # most layers page alike
        for name, pool in pools.items():
            if not sources[name]:
                self.unwritten[name] = pool.pages(local)
                continue
            other = sources[name][0].pool
            if (key := (pool.group, other.group, pool.pages_per_block)) not in known:
                here, there = pool.pages(local), other.pages(remote)[... if pool.kind == "state" else wanted]
                if pool.kind == "sliding_window" and not (there := there[-len(here) :]).all():
                    raise ValueError("its window slid past the prompt's end; ask it for one token only")
                order = there.argsort()
                known[key] = here[order], there[order], here[len(there) :]
            here, there, spare = known[key]
            if len(spare):
                self.unwritten[name] = spare
            if pool.rows == BLOCK_SIZE and other.head_range != pool.head_range:  # too many short ranges
                self.staged.append(Pages(name, here, there))
            else:
                self.read_in_place(Pages(name, here, there))

    def read_in_place(self, pages: Pages) -> None:
        """Most layers' ranges differ only in their pools' addresses, so they are worked out once."""
        pool = self.pools[pages.name]
        for source in self.sources[pages.name]:
            key = pool._replace(address=0), source.pool._replace(address=0), source.heads
            if key not in self.relative:
                rows = 1 if source.pool.head_range == pool.head_range else pool.rows  # ranges in a page
                length = len(source.heads) * pool.head_bytes * pool.rows // rows
                local = source.offsets(pool, pages.local, rows)
                self.relative[key] = merge(local, source.offsets(source.pool, pages.remote, rows), length)
            self.direct[source.peer].append(self.relative[key] + (pool.address, source.pool.address, 0))

    def rounds(self, staging: Tensor) -> Iterator[tuple[Reads, Landed]]:
        """Fill `staging` as often as it takes. Gives the reads, and each pool's heads as they then lie."""
        landed: Landed = []
        reads, used = new_reads(), 0
        for name, local, remote in self.staged:
            sources = self.sources[name]
            while len(local):
                if not (count := (len(staging) - used) // sum(each.pool.page_bytes for each in sources)):
                    yield reads, landed
                    reads, landed, used = new_reads(), [], 0
                    continue
                there, parts = remote[:count], []
                for source in sources:
                    pool, size = source.pool, source.pool.page_bytes
                    room = staging[used : (used := used + len(there) * size)]
                    slots = room.data_ptr() + np.arange(len(there)) * size
                    reads[source.peer].append(merge(slots, pool.address + there * size, size))
                    heads = source.offset_in(pool), len(source.heads) * pool.head_bytes
                    parts.append(room.view(len(there), pool.rows, -1).narrow(2, *heads))
                landed.append((name, local[:count], parts))
                local, remote = local[count:], remote[count:]
        if landed:
            yield reads, landed


def page_rows(caches: KVCache, name: str) -> Tensor:
    return caches.paged[name].pages.flatten(1).view(torch.int8)


@torch.inference_mode()
def interleave(caches: KVCache, device: Device, landed: Landed) -> None:
    """Join the staged heads into whole pages, and store those."""
    for name, pages, parts in landed:
        kernels.write_rows(page_rows(caches, name), torch.cat(parts, 2).flatten(1), device.upload(pages))


@torch.inference_mode()
def zero(caches: KVCache, device: Device, unwritten: Mapping[str, np.ndarray]) -> None:
    for name, pages in unwritten.items():
        rows = page_rows(caches, name)
        for part in device.upload(pages).split(ZEROED_AT_ONCE):
            kernels.write_rows(rows, rows.new_zeros(len(part), rows.shape[1]), part)
