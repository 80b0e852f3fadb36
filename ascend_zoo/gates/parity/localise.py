"""Finds the first attention or MLP after which an engine's residual stream differs from the reference's."""

from typing import Any

import torch
from torch import Tensor

from ascend_zoo.gates.engine.protocol import Engine
from ascend_zoo.gates.parity.compare import Comparison
from ascend_zoo.gates.parity.workload import MIN_TOKENS
from ascend_zoo.gates.reference.expected import Expected, stride
from ascend_zoo.gates.report import Check

NAME = "first layer that parts"


def localise(engine: Engine, expected: Expected, compared: Comparison, rows: Tensor, limit: float) -> Check:
    """Trace the request that did worst among `rows`, scoring its prompt and decoded tokens separately."""
    by_request = [rows[compared.requests[rows] == number] for number in compared.requests[rows].unique()]
    rows = max(by_request, key=lambda own: compared.score(own) * len(own) ** 0.5)
    worst = compared.observations[int(rows[0])]
    case, truth = expected.cases[worst.case], expected.truths[worst.case]
    first = len(case.tokens) - 1 - truth.streams.shape[1]
    request = case.request(worst.start, prompt_logprobs=worst.phase != "prefix hits")
    traced = engine.trace(request, first, stride(expected.origin.config))
    if traced is None:
        return Check("parity", NAME, "not checked", note="let the gate start the engine: leave out --url")

    answer, trace = traced
    end = min(case.shared_with(answer, worst.start), len(case.tokens) - 1)
    positions = torch.tensor([position for position in sorted(trace) if position < end])
    given = torch.tensor([trace[position] for position in positions.tolist()]).transpose(0, 1)
    error = (given - truth.streams[:, positions - first]).norm(dim=-1).nan_to_num(torch.inf, torch.inf)
    floor, decoded = truth.stream_floor[:, positions - first], positions >= worst.start
    groups = [group for group in (~decoded, decoded) if group.sum() >= MIN_TOKENS] or [positions >= 0]
    by_group = [error[:, group].median(1).values / floor[:, group].median(1).values for group in groups]
    scores = torch.stack(by_group).amax(0)

    details: dict[str, Any] = {"scores": scores.tolist()}  # after each layer's attention, and after its MLP
    if not (scores > limit).any():
        note = "none in most tokens of a lone request: suspect batching, graphs, a few keys or the head"
        return Check("parity", NAME, "failed", note=note, details=details)
    stage = int((scores > limit).nonzero()[0])
    layer, part = stage // 2, ("attention", "MLP")[stage % 2]
    note, details = f"layer {layer}, {part}", details | {"layer": layer, "part": part}
    return Check.of("parity", NAME, float(scores[stage]), None, limit, note=note, details=details)
