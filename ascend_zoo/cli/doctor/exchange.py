"""Tells how tokens reach their experts under expert parallelism, and which HCCL_BUFFSIZE would change it."""

from bisect import bisect_left
from copy import copy

from ascend_zoo.cli.doctor.fit import Fit
from ascend_zoo.cli.doctor.report import Report
from ascend_zoo.layers import MoE

NAMES = {"fused": "the fused exchange", "all_to_all": "all-to-all", "all_gather": "all-gather"}
BUFFER_SIZES = range(1, 8193)  # the values of HCCL_BUFFSIZE, in MiB, that are worth advising


def examine(fit: Fit, report: Report) -> None:
    layers = fit.planner.stages(fit.layout)[-1].target.find(MoE).values()
    if (moe := next(iter(layers), None)) is None or moe.experts.ep.size == 1:
        return
    tokens = fit.options.max_decode_requests * fit.options.decode_query_len
    decode = moe.exchange(tokens, captured=True)
    prefill = moe.exchange(fit.options.max_tokens, captured=False)
    text = f"The largest decode step uses {NAMES[decode]}, and the largest prefill {NAMES[prefill]}."

    def is_fused(buffer_mib: int) -> bool:
        experts = copy(moe.experts)
        experts.capacity = experts.capacity_in(buffer_mib)
        return experts.exchange(tokens, captured=True) == "fused"

    if decode != "fused" and not moe.gate.lora and is_fused(BUFFER_SIZES[-1]):
        least = BUFFER_SIZES[bisect_left(BUFFER_SIZES, True, key=is_fused)]
        text += f" With HCCL_BUFFSIZE={least}, that decode step would use the fused exchange."
    report.note("launch", "experts", text)
