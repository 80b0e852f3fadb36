"""The gated delta rule: S ← eᵍ·S;  S ← S + β·(v - S·k)·kᵀ;  o = S·q / √Dk.

q and k are [T, key heads, Dk], v is [T, N, Dv], g (float32) and β are [T, N], and a state is [N, Dv, Dk].
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ascend_zoo.kernels.table import ops

CHUNK = 64


def recurrent_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor,
    *,
    lengths: Tensor,
    slots: Tensor,
    resume: Tensor,
) -> Tensor:
    """Sequences of 1 to 8 tokens. The state after token t is stored in `states[slots[t]]`.

    Sequence b starts from what the slot of its own token number `resume[b]`, counted from 1, holds.
    """
    return ops.npu_recurrent_gated_delta_rule(
        q.contiguous(),
        k.contiguous(),
        v.contiguous(),
        states,
        beta=beta.contiguous(),
        scale=q.shape[-1] ** -0.5,
        actual_seq_lengths=lengths,
        ssm_state_indices=slots,
        num_accepted_tokens=resume,
        g=g.contiguous(),
    )


class Chunks(NamedTuple):
    """B sequences cut into C chunks: every first chunk, longest sequence first, then every second, ...

    The sequences that go on are thus the leading ones of each round. States are numbered likewise:
    B initial ones in that order, then one after each chunk.
    """

    rounds: list[int]  # the chunks in each
    order: Tensor  # [B]: the sequences, longest first
    tokens: Tensor  # [C, CHUNK]: a short chunk repeats its last token
    real: Tensor  # [C, CHUNK]: false for those repeats
    entering: Tensor  # [C]: the state before each chunk
    final: Tensor  # [B]: each sequence's last state
    places: Tensor  # [T]: each token's place among the C * CHUNK

    @classmethod
    def of(cls, counts: np.ndarray, upload: Callable[[np.ndarray], Tensor]) -> "Chunks":
        order, needed = np.argsort(-counts, kind="stable"), -(-counts // CHUNK)
        turn, rank = np.nonzero(np.arange(needed.max())[:, None] < needed[order])
        rounds, owner = np.bincount(turn), order[rank]
        offsets = turn[:, None] * CHUNK + np.arange(CHUNK)
        real = offsets < counts[owner, None]
        tokens = (counts.cumsum() - counts)[owner, None] + np.minimum(offsets, counts[owner, None] - 1)
        first_state = np.cumsum([0, len(counts), *rounds])
        final = first_state[needed] + np.argsort(order)
        places = np.flatnonzero(real)[np.argsort(tokens[real])]
        return cls(
            rounds.tolist(), *map(upload, (order, tokens, real, first_state[turn] + rank, final, places))
        )


def invert_unit_lower(a: Tensor) -> Tensor:
    """(I + a)⁻¹ for the part of a [..., CHUNK, CHUNK] below its diagonal, by doubling diagonal blocks.

    The shorter product (I - a)(I + a²)(I + a⁴)... cancels huge terms when keys repeat, as in padding.
    """
    place = torch.arange(CHUNK, device=a.device)
    apart = (place[:, None] ^ place).tril()  # its top bit is the size of the blocks that an entry joins
    inverse = torch.eye(CHUNK, device=a.device) - a * (apart == 1)
    for size in (2**power for power in range(1, CHUNK.bit_length() - 1)):
        inverse = inverse - inverse @ (a * (apart // size == 1)) @ inverse
    return inverse


def chunked_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial: Tensor, chunks: Chunks
) -> tuple[Tensor, Tensor]:
    """Sequences of any length, from states `initial` [B, ...]: o, and the final states in float32.

    It is made of float32 matrix products, since the stock chunked operator asks for g ≥ -1.
    A chunk acts on the state as S ← S·carry + gain, so only that one product is sequential.
    """

    def cut(x: Tensor) -> Tensor:
        """[T, heads, ...] to [C, heads, CHUNK, ...]."""
        return x.index_select(0, chunks.tokens.flatten()).unflatten(0, (-1, CHUNK)).transpose(1, 2).float()

    dtype, heads, size = v.dtype, v.shape[1], k.shape[-1]
    q, k = (cut(x)[:, :, None].expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2) for x in (q, k))
    beta, g = (cut(x[..., None]) * chunks.real[:, None, :, None] for x in (beta, g))
    g = g.cumsum(2)
    decay, since_start = (g - g.mT).tril().exp().tril(), g.exp()

    # Token i writes βᵢ·(vᵢ - S·kᵢ), which given the entering state S₀ is uᵢ - S₀·wᵢ.
    solve = invert_unit_lower(k @ k.mT * decay * beta) * beta.mT
    u, w = solve @ cut(v), solve @ (k * since_start)
    lasting = k * decay[:, :, -1, :, None]
    carry = torch.eye(size, device=k.device) * since_start[:, :, -1:] - w.mT @ lasting
    states = torch.cat([initial.index_select(0, chunks.order).float(), u.mT @ lasting])
    scan(states.flatten(0, 1), carry.flatten(0, 1), [count * heads for count in chunks.rounds])

    entering = states.index_select(0, chunks.entering).mT
    o = (q * since_start) @ entering + (q @ k.mT * decay) @ (u - w @ entering)
    o = (o * size**-0.5).to(dtype).transpose(1, 2).flatten(0, 1)
    return o.index_select(0, chunks.places), states.index_select(0, chunks.final)


def scan(states: Tensor, carry: Tensor, rounds: Sequence[int]) -> None:
    """Turn each chunk's gain into the state after it, in place, with one product a round."""
    before, *gains = states.split([rounds[0], *rounds])
    for gain, factor in zip(gains, carry.split(list(rounds)), strict=True):
        before = gain.baddbmm_(before[: len(gain)], factor)
