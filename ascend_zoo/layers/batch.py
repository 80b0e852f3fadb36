"""What a layer knows of the step: T tokens of B requests, packed one request after another."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ascend_zoo.kernels import Chunks


class HostLengths(NamedTuple):
    """Dense attention takes its lengths as host lists."""

    query_ends: list[int]
    kv_lengths: list[int]


class Window(NamedTuple):
    """After the first draft, the host does not know how many tokens were accepted, so it knows a query's
    position only to within `width`. Attention then computes all `width` candidates, and one is kept."""

    width: int
    rows: Tensor  # [B]: the true position's row among the B * width


class StateMetadata(NamedTuple):
    """Where recurrent states are, for each of G cache groups. The D decoding requests have Td tokens."""

    read_indices: Tensor  # [G, B]: the state that each request starts from. A prefill also writes it
    stored_tokens: Tensor  # the tokens after which a state is stored: all of a decode's, and a prefill's last
    write_indices: Tensor  # [G, stored tokens]: where those states go
    conv_indices: Tensor  # [T, kernel]: each convolution's inputs, among the T tokens and the stored ones
    decode_lengths: Tensor  # [D] int32. This and the next two are operands of kernels.recurrent_delta_rule
    decode_indices: Tensor  # [G, Td] int32
    num_accepted_tokens: Tensor  # [D] int32
    chunks: Chunks | None  # of the prefills


@dataclass(frozen=True)
class Batch:
    slot_mapping: Tensor  # [T] int64: where each token goes in a paged cache
    block_table: Tensor  # [B, blocks] int32
    query_ends: Tensor  # [B] int32: the running total of tokens
    kv_lengths: Tensor  # [B] int32: cached tokens, this step's included
    causal_mask: Tensor
    # Call this once for each fused attention call: a graph counts the calls, to refresh their lists.
    # With `by_query=True` it lists the decodes alone, each of their queries as a sequence of its own.
    host_lengths: Callable[..., HostLengths]
    num_decodes: int  # the leading requests, which bring no more tokens than a decode does
    _: KW_ONLY
    max_tokens_across_dp: int  # the most that any DP rank has in this pass; T without DP
    window: Window | None = None
    states: StateMetadata | None = None
    captured: bool = False  # every DP rank runs this pass as a graph
    profiling: bool = False  # start-up is measuring this pass's memory
    scratch: dict[object, Any] = field(default_factory=dict)  # what one layer leaves for the later ones

    def widen(self, queries: Tensor) -> Tensor:
        """Queries as the host's lengths count them. Each fills its window, so one copy is in place."""
        if self.window is None:
            return queries
        return queries[:, None].expand(-1, self.window.width, *queries.shape[1:]).flatten(0, 1)

    def narrow(self, attended: Tensor) -> Tensor:
        """The inverse of `widen`, for attention's result."""
        return attended if self.window is None else attended.index_select(0, self.window.rows)
