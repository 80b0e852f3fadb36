"""The device's work in one step. A decode never waits or branches on a value, so it can be captured."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ascend_zoo.layers import CausalLM
from ascend_zoo.runtime.adapters import Adapters
from ascend_zoo.runtime.cache.kv_cache import Caches
from ascend_zoo.runtime.cache.states import States
from ascend_zoo.runtime.heads.drafting import Proposer, Verified
from ascend_zoo.runtime.heads.sampler import Pick, Sampler
from ascend_zoo.runtime.inputs.batches import Batches, Lengths
from ascend_zoo.runtime.inputs.requests import Requests
from ascend_zoo.runtime.inputs.staging import Inputs
from ascend_zoo.runtime.outputs import SPOILED


class Outputs(NamedTuple):
    hidden: Tensor  # [T, hidden]
    sampled: Tensor  # [B, W]
    record: Tensor  # [B, 2 + W + k]: drafts accepted, tokens now cached, tokens sampled or SPOILED, drafts


@dataclass
class Step:
    model: CausalLM
    proposer: Proposer | None
    sampler: Sampler
    table: Requests
    caches: Caches
    causal_mask: Tensor
    states: States | None
    adapters: Adapters | None
    received: Tensor | None = None  # from the pipeline stage before this one

    def __call__(self, inputs: Inputs, lengths: Lengths, pick: Pick) -> Outputs:
        history, width = self.table.history, self.table.options.width
        batches = Batches(inputs, lengths, self.table, self.caches.first_spare_slot, self.causal_mask)
        if self.states:
            batches.target.states = self.states.rows(inputs, lengths)
        if self.adapters:
            self.adapters.select(inputs.adapter_slot[inputs.owner])
        tokens = history[inputs.seat[inputs.owner], batches.positions].long()
        received = None if self.received is None else self.received[: len(tokens)]
        hidden, features = self.model(tokens.clamp(min=0), batches.positions, batches.target, received)
        if not self.model.model.is_last:
            return Outputs(hidden, tokens[:0], tokens[:0])

        # Sample after each request's last certain token, and after each of its drafts.
        column = torch.arange(width, device=tokens.device)
        rows = (inputs.query_ends - 1)[:, None] - (inputs.drafts[:, None] - column).clamp(min=0)
        logits = self.model.compute_logits(hidden[rows.flatten()], rows.flatten(), lengths.captured)
        logits = logits.unflatten(0, (-1, width))
        positions = batches.positions[rows]
        sampled = self.sampler(logits, inputs, positions, pick)

        # A draft stands if the target picked it too, so the output has exactly the target's distribution.
        wrong = (tokens[rows.roll(-1, 1)] != sampled) | (column >= inputs.drafts[:, None])
        accepted = torch.where(wrong, column, width).amin(1, keepdim=True)
        last = positions.gather(1, accepted)
        self.table.computed[inputs.seat] = last[:, 0] + 1
        if self.states:
            self.states.accept(inputs, accepted[:, 0])
        self.table.append(inputs.seat, inputs.samples, last + 1, sampled.gather(1, accepted))

        # A sum is finite only if all its terms are. A prompt's earlier tokens have no logits here, and a
        # static int8 scale would hide their NaN from the last one, so their states count too.
        total = logits.sum(-1, dtype=torch.float32)
        if not lengths.captured or width > 1:
            own = hidden.sum(-1, dtype=torch.float32).masked_fill(
                batches.positions > last[inputs.owner, 0], 0
            )
            total = total.index_add(0, inputs.owner, own[:, None].expand(-1, width))
        record = [accepted, last + 1, torch.where(total.abs() < torch.inf, sampled, SPOILED)]
        if self.proposer:
            verified = Verified(batches, history, features, last[:, 0], rows.gather(1, accepted)[:, 0])
            record.append(self.proposer(verified, width - 1))
            self.table.append(inputs.seat, inputs.samples, last + 1 + column[1:], record[-1])
        return Outputs(hidden, sampled, torch.cat(record, 1))
