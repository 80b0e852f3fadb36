"""Grammars, bans, biases, penalties and thinking budgets, written into the sampler's buffers.

None of them depends on the logits, only on tokens that the device holds before the step, drafts included.
So they run ahead of the graph, with shapes that fit the requests that use them, and without a wait.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ascend_zoo.runtime.heads.rules import Rules
from ascend_zoo.runtime.heads.sampler import Sampler
from ascend_zoo.runtime.inputs.requests import Requests
from ascend_zoo.runtime.inputs.staging import Inputs, Plan

FORCE = 1e9


class Constraints:
    def __init__(self, sampler: Sampler, table: Requests) -> None:
        self.sampler, self.table, self.upload = sampler, table, table.device.upload
        self.dirty_rows = 0

    def apply(self, plan: Plan, inputs: Inputs, grammars: Mapping[str, np.ndarray]) -> None:
        """`grammars` holds a packed mask [W, words] for each request that has one."""
        if self.dirty_rows:
            for buffer in (self.sampler.bias, self.sampler.seen, self.sampler.penalty):
                buffer[: self.dirty_rows].zero_()
        rules = {row: r.rules for row, r in enumerate(plan.requests) if r.rules and plan.samples[row]}
        self.dirty_rows = len(plan.requests) if rules or grammars else 0
        if not self.dirty_rows:
            return
        masks = {row: grammars[name] for row, name in enumerate(plan.ids) if name in grammars}
        self.mask(masks, rules)

        start = inputs.exact_start(self.table)
        # [B, W]: how long the sequence is when each row of logits is sampled.
        lengths = (start + inputs.count - inputs.num_drafts)[:, None] + self.count_to(
            self.table.options.decode_query_len
        )
        for size in {size for own in rules.values() for size in own.edits}:
            self.edit({row: own for row, own in rules.items() if size in own.edits}, size, inputs, lengths)
        if rows := [row for row, own in rules.items() if own.penalized]:
            self.penalize(plan, rows, lengths)
        if rows := [row for row in rules if plan.requests[row].sampling.thinking_budget is not None]:
            self.end_thinking(plan, rows, lengths)

    def count_to(self, stop: int) -> Tensor:
        return torch.arange(stop, device=self.table.device.torch)

    def history(self, plan: Plan, rows: list[int]) -> Tensor:
        """The tokens of some rows, [rows, L], cut at the longest."""
        longest = int((plan.start + plan.count)[rows].max())
        return self.table.token_ids[:, :longest].index_select(0, self.upload(plan.req_index[rows]))

    def mask(self, masks: dict[int, np.ndarray], rules: dict[int, Rules]) -> None:
        _, width, vocabulary = self.sampler.bias.shape
        for row, own in rules.items():
            if own.allowed is not None:
                masks[row] = masks.get(row, np.full((width, 1), -1, np.int32)) & own.allowed
        if masks:
            bits = self.upload((1 << np.arange(32)).astype(np.int32))
            banned = (self.upload(np.stack(list(masks.values())))[..., None] & bits) == 0
            bias = torch.where(banned.flatten(2)[..., :vocabulary], -torch.inf, 0.0)
            self.sampler.bias.index_copy_(0, self.upload(np.array(list(masks))), bias)

    def edit(self, rules: dict[int, Rules], size: int, inputs: Inputs, lengths: Tensor) -> None:
        """All edits whose prefix has `size` tokens."""
        row = self.upload(np.repeat(list(rules), [len(own.edits[size]) for own in rules.values()]))[:, None]
        edits = self.upload(np.concatenate([own.edits[size] for own in rules.values()]))
        values = self.upload(np.concatenate([own.values[size] for own in rules.values()]))[:, None]
        token, lo, hi, prefix = edits.split([1, 1, 1, size], -1)
        length = lengths[row[:, 0]]
        active = (lo <= length) & (length < hi)
        if size:
            places = (length[..., None] - size + self.count_to(size)).clamp(min=0)
            active &= (self.table.token_ids[inputs.req_index[row][..., None], places] == prefix[:, None]).all(
                -1
            )
        where = (row, self.count_to(lengths.shape[1]), token)
        self.sampler.bias.index_put_(where, torch.where(active, values, 0), accumulate=True)

    def penalize(self, plan: Plan, rows: list[int], lengths: Tensor) -> None:
        """Repetition counts the prompt too; frequency and presence count only the output."""
        requests, index = [plan.requests[row] for row in rows], self.upload(np.array(rows))
        settings = [
            (r.sampling.frequency_penalty, r.sampling.presence_penalty, r.prompt_length) for r in requests
        ]
        frequency, presence, prompt_length = self.upload(np.array(settings, np.float32)).T[..., None, None]
        tokens = self.history(plan, rows).long().clamp(min=0)[:, None]
        place = self.count_to(tokens.shape[-1])
        written = place < lengths[index][..., None]

        def count(counted: Tensor) -> Tensor:
            zeros = self.sampler.penalty.new_zeros(len(rows), *self.sampler.penalty.shape[1:])
            return zeros.scatter_add_(-1, tokens.expand_as(counted), counted.float())

        self.sampler.seen.index_copy_(0, index, count(written) > 0)
        output = count(written & (place >= prompt_length))
        self.sampler.penalty.index_copy_(0, index, frequency * output + presence * (output > 0))

    def end_thinking(self, plan: Plan, rows: list[int], lengths: Tensor) -> None:
        """Where thinking is open and its budget is spent, force the next token of the closing sequence."""
        reasoning = self.table.options.reasoning
        assert reasoning is not None
        index, tokens = self.upload(np.array(rows)), self.history(plan, rows)
        budgets = [min(plan.requests[row].sampling.thinking_budget or 0, 2**31) for row in rows]
        lengths, after = lengths[index], self.count_to(tokens.shape[1]) + 1

        def last_end(pattern: Sequence[int]) -> Tensor:
            """[rows, W]: the length at which the pattern last ended, or 0."""
            found = after >= len(pattern)
            for back, token in enumerate(reversed(pattern)):
                found = found & (tokens.roll(back, 1) == token)
            return torch.where(found[:, None] & (after <= lengths[..., None]), after, 0).amax(-1)

        opened = last_end(reasoning.start)
        spent = (opened > last_end(reasoning.end)) & (
            lengths - opened >= self.upload(np.array(budgets))[:, None]
        )
        token = torch.full_like(lengths, reasoning.forced_end[0])
        for done in range(1, len(reasoning.forced_end)):
            token = torch.where(
                last_end(reasoning.forced_end[:done]) == lengths, reasoning.forced_end[done], token
            )
        where = (index[:, None], self.count_to(lengths.shape[1]), token)
        self.sampler.bias[where] = torch.where(spent, FORCE, self.sampler.bias[where])
