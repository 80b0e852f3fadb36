"""What a layer knows of the step: T tokens of B requests, packed one request after another."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ascend_zoo.kernels import Chunks


class HostLengths(NamedTuple):
    """Dense attention takes its lengths as host lists."""

    query_ends: list[int]
    kv_lengths: list[int]


class Window(NamedTuple):
    """Late in drafting the host knows each request's one position only to within `width` places."""

    width: int
    rows: Tensor  # [B]: the true position's row among the B * width


class StateRows(NamedTuple):
    """The slots of recurrent state, for each of G groups of layers. The D decodes have Td tokens."""

    sources: Tensor  # [G, B]: the state that each request starts from, and that a prefill replaces
    kept: Tensor  # the tokens after which state is stored: all of a decode's, and a prefill's last
    targets: Tensor  # [G, kept]: where
    taps: Tensor  # [T, width]: a convolution's inputs, among the T tokens and then the B tails
    lengths: Tensor  # [D] int32. This and the next two are operands of kernels.recurrent_delta_rule
    slots: Tensor  # [G, Td] int32
    resume: Tensor  # [D] int32
    chunks: Chunks | None  # of the prefills


@dataclass
class Batch:
    slots: Tensor  # [T] int64: where each token goes in a paged cache
    block_table: Tensor  # [B, blocks] int32
    query_ends: Tensor  # [B] int32: running total of tokens
    kv_lengths: Tensor  # [B] int32: cached tokens, this step's included
    causal_mask: Tensor
    # Call this once for each fused attention call: a graph counts the calls, to refresh their lists.
    # With `by_query=True` it lists the decodes alone, each of their queries as a sequence of its own.
    host_lengths: Callable[..., HostLengths]
    decodes: int  # the leading requests that bring no more tokens than a decode does
    window: Window | None = None
    chosen: Tensor | None = None  # the latest indexer's positions, [this rank's queries, 1, count]
    memo: dict[object, Any] = field(default_factory=dict, kw_only=True)  # worked out once for all layers
    states: StateRows | None = None
    agreed_tokens: int = field(kw_only=True)  # the most that any replica has in this pass; T without DP
    captured: bool = field(default=False, kw_only=True)  # every replica runs this pass as a graph
    profiling: bool = field(default=False, kw_only=True)  # start-up is measuring this pass's memory

    def widen(self, queries: Tensor) -> Tensor:
        """Queries as the host's lengths count them. Each fills its window, so one copy is in place."""
        if self.window is None:
            return queries
        return queries[:, None].expand(-1, self.window.width, *queries.shape[1:]).flatten(0, 1)

    def narrow(self, attended: Tensor) -> Tensor:
        """The inverse of `widen`, for attention's result."""
        return attended if self.window is None else attended.index_select(0, self.window.rows)
