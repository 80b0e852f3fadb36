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

FORCE = 1e9  # a bias so large that its token is always sampled


class Constraints:
    def __init__(self, sampler: Sampler, requests: Requests) -> None:
        self.sampler, self.requests, self.upload = sampler, requests, requests.device.upload
        self.dirty_rows = 0  # the leading rows of the sampler's buffers that may be nonzero

    def apply(self, plan: Plan, inputs: Inputs, grammars: Mapping[str, np.ndarray]) -> None:
        """`grammars` holds a token bitmask [W, V / 32] by request id, where W is `decode_query_len`."""
        if self.dirty_rows:
            for buffer in (self.sampler.bias, self.sampler.seen, self.sampler.penalty):
                buffer[: self.dirty_rows].zero_()
        rules = {row: r.rules for row, r in enumerate(plan.requests) if r.rules and plan.samples[row]}
        self.dirty_rows = len(plan.requests) if rules or grammars else 0
        if not self.dirty_rows:
            return
        masks = {row: grammars[req_id] for row, req_id in enumerate(plan.ids) if req_id in grammars}
        self.mask(masks, rules)

        first_length = inputs.exact_start(self.requests) + inputs.count - inputs.num_drafts
        # [B, W]: how long the sequence is when each row of logits is sampled.
        lengths = first_length[:, None] + self.arange(self.requests.options.decode_query_len)
        for size in {size for rule in rules.values() for size in rule.edits}:
            self.edit({row: rule for row, rule in rules.items() if size in rule.edits}, size, inputs, lengths)
        if rows := [row for row, rule in rules.items() if rule.penalized]:
            self.penalize(plan, rows, lengths)
        if rows := [row for row in rules if plan.requests[row].sampling.thinking_budget is not None]:
            self.end_thinking(plan, rows, lengths)

    def arange(self, stop: int) -> Tensor:
        return torch.arange(stop, device=self.requests.device.torch)

    def token_ids(self, plan: Plan, rows: list[int]) -> Tensor:
        """The token ids of the given rows, [rows, L], where L is the length of the longest."""
        longest = int((plan.start + plan.count)[rows].max())
        return self.requests.token_ids[:, :longest].index_select(0, self.upload(plan.req_index[rows]))

    def mask(self, masks: dict[int, np.ndarray], rules: dict[int, Rules]) -> None:
        """Set the bias to minus infinity wherever a grammar or allowed_token_ids excludes a token."""
        _, decode_query_len, vocab_size = self.sampler.bias.shape
        for row, rule in rules.items():
            if rule.allowed is not None:
                masks[row] = masks.get(row, np.full((decode_query_len, 1), -1, np.int32)) & rule.allowed
        if masks:
            bits = self.upload((1 << np.arange(32)).astype(np.int32))
            banned = (self.upload(np.stack(list(masks.values())))[..., None] & bits) == 0
            bias = torch.where(banned.flatten(2)[..., :vocab_size], -torch.inf, 0.0)
            self.sampler.bias.index_copy_(0, self.upload(np.array(list(masks))), bias)

    def edit(self, rules: dict[int, Rules], size: int, inputs: Inputs, lengths: Tensor) -> None:
        """Add to the bias all the edits (see `Rules`) whose prefix has `size` tokens."""
        row = self.upload(np.repeat(list(rules), [len(rule.edits[size]) for rule in rules.values()]))[:, None]
        edits = self.upload(np.concatenate([rule.edits[size] for rule in rules.values()]))
        values = self.upload(np.concatenate([rule.values[size] for rule in rules.values()]))[:, None]
        token, lo, hi, prefix = edits.split([1, 1, 1, size], -1)
        length = lengths[row[:, 0]]
        active = (lo <= length) & (length < hi)
        if size:
            positions = (length[..., None] - size + self.arange(size)).clamp(min=0)
            last_tokens = self.requests.token_ids[inputs.req_index[row][..., None], positions]
            active &= (last_tokens == prefix[:, None]).all(-1)
        where = (row, self.arange(lengths.shape[1]), token)
        self.sampler.bias.index_put_(where, torch.where(active, values, 0), accumulate=True)

    def penalize(self, plan: Plan, rows: list[int], lengths: Tensor) -> None:
        """Repetition counts the prompt too; frequency and presence count only the output."""
        requests, index = [plan.requests[row] for row in rows], self.upload(np.array(rows))
        settings = [
            (r.sampling.frequency_penalty, r.sampling.presence_penalty, r.prompt_length) for r in requests
        ]
        frequency, presence, prompt_length = self.upload(np.array(settings, np.float32)).T[..., None, None]
        tokens = self.token_ids(plan, rows).long().clamp(min=0)[:, None]
        position = self.arange(tokens.shape[-1])
        written = position < lengths[index][..., None]

        def count(counted: Tensor) -> Tensor:
            zeros = self.sampler.penalty.new_zeros(len(rows), *self.sampler.penalty.shape[1:])
            return zeros.scatter_add_(-1, tokens.expand_as(counted), counted.float())

        self.sampler.seen.index_copy_(0, index, count(written) > 0)
        output = count(written & (position >= prompt_length))
        self.sampler.penalty.index_copy_(0, index, frequency * output + presence * (output > 0))

    def end_thinking(self, plan: Plan, rows: list[int], lengths: Tensor) -> None:
        """Where thinking is open and its budget is spent, force the next token of the closing sequence."""
        reasoning = self.requests.options.reasoning
        assert reasoning is not None
        index, tokens = self.upload(np.array(rows)), self.token_ids(plan, rows)
        budgets = [min(plan.requests[row].sampling.thinking_budget or 0, 2**31) for row in rows]
        lengths, after = lengths[index], self.arange(tokens.shape[1]) + 1

        def last_end(pattern: Sequence[int]) -> Tensor:
            """[rows, W]: the length at which the pattern last ended, or 0."""
            found = after >= len(pattern)
            for back, token in enumerate(reversed(pattern)):
                found = found & (tokens.roll(back, 1) == token)
            return torch.where(found[:, None] & (after <= lengths[..., None]), after, 0).amax(-1)

        opened = last_end(reasoning.start)
        is_open = opened > last_end(reasoning.end)
        spent = is_open & (lengths - opened >= self.upload(np.array(budgets))[:, None])
        closing = reasoning.forced_end
        token = torch.full_like(lengths, closing[0])
        for done in range(1, len(closing)):
            token = torch.where(last_end(closing[:done]) == lengths, closing[done], token)
        where = (index[:, None], self.arange(lengths.shape[1]), token)
        self.sampler.bias[where] = torch.where(spent, FORCE, self.sampler.bias[where])
