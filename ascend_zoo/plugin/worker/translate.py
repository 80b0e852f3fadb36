"""vLLM's scheduler output into the runtime's types, and the runtime's result back."""

from dataclasses import dataclass, field

import numpy as np
import torch
from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import (
    AsyncModelRunnerOutput,
    KVConnectorOutput,
    LogprobsLists,
    LogprobsTensors,
    ModelRunnerOutput,
)

from ascend_zoo.runtime.outputs import Pending
from ascend_zoo.runtime.types import Adapter, NewRequest, Sampling, Schedule, ScheduledRequest


def sampling(params: SamplingParams, vocabulary: int) -> Sampling:
    def how_many(count: int | None) -> int | None:
        return count and (vocabulary if count == -1 else min(count, vocabulary))

    return Sampling(
        temperature=params.temperature,
        top_k=params.top_k,
        top_p=params.top_p,
        min_p=params.min_p,
        seed=params.seed,
        repetition_penalty=params.repetition_penalty,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        logit_bias=params.logit_bias or {},
        allowed_tokens=params.allowed_token_ids,
        bad_words=[word for word in params.bad_words_token_ids or () if word],
        min_tokens=params.min_tokens,
        stop_tokens=sorted(params.all_stop_token_ids),
        thinking_budget=params.thinking_token_budget,
        logprobs=how_many(params.num_logprobs),
        logprob_tokens=params.logprob_token_ids or (),
        prompt_logprobs=how_many(params.prompt_logprobs),
    )


def scheduled_requests(step: SchedulerOutput) -> list[ScheduledRequest]:
    new, cached = step.scheduled_new_reqs, step.scheduled_cached_reqs
    progress = [(request.req_id, request.num_computed_tokens, request.block_ids) for request in new]
    progress += zip(cached.req_ids, cached.num_computed_tokens, cached.new_block_ids, strict=True)
    counts, drafts = step.num_scheduled_tokens, step.scheduled_spec_decode_tokens
    # Only the number of drafts counts: their ids are placeholders, and the device holds the real ones.
    return [
        ScheduledRequest(name, start, counts[name], len(drafts.get(name, ())), more or ())
        for name, start, more in progress
    ]


def schedule(step: SchedulerOutput, vocabulary: int) -> Schedule:
    return Schedule(
        scheduled_requests(step),
        [
            NewRequest(
                r.req_id,
                r.prefill_token_ids,
                r.prompt_len,
                sampling(r.sampling_params, vocabulary),
                r.lora_request and Adapter(r.lora_request.lora_int_id, r.lora_request.lora_path),
            )
            for r in step.scheduled_new_reqs
        ],
        list(step.finished_req_ids),
        list(step.preempted_req_ids or ()),
    )


def grammars(output: GrammarOutput | None, width: int) -> dict[str, np.ndarray]:
    if output is None:
        return {}
    names = output.structured_output_request_ids
    return dict(zip(names, output.grammar_bitmask.reshape(len(names), width, -1), strict=True))


@dataclass
class Output(ModelRunnerOutput):
    refused: dict[str, str] = field(default_factory=dict)  # why these requests cannot have their adapters


def output(ids: list[str], tokens: list[list[int]], transfers: KVConnectorOutput | None) -> Output:
    return Output(req_ids=ids, sampled_token_ids=tokens, kv_connector_output=transfers)


@dataclass
class AsyncOutput(AsyncModelRunnerOutput):
    """vLLM calls `get_output` once it has scheduled the next step, perhaps on another thread."""

    pending: Pending
    tokens: int | None  # the step's size, given under --cudagraph-metrics
    refused: dict[str, str]
    transfers: KVConnectorOutput | None

    def get_output(self) -> Output:
        result, width = self.pending.result(), self.pending.sampled.token_ids.shape[1]
        reply = output(result.ids, result.tokens, self.transfers)
        reply.refused, reply.num_nans_in_logits = self.refused, dict.fromkeys(result.has_nan, 1)
        if result.logprobs:
            reply.logprobs = LogprobsLists(
                *result.logprobs, list(range(0, len(result.logprobs.ranks) + 1, width))
            )
        for name, scores in result.prompt_logprobs.items():
            reply.prompt_logprobs_dict[name] = LogprobsTensors(*map(torch.from_numpy, scores))
        if self.tokens is not None:
            padded = self.pending.graph_rows * width or self.tokens
            mode = "FULL" if self.pending.graph_rows else "NONE"
            reply.cudagraph_stats = CUDAGraphStat(self.tokens, padded, padded - self.tokens, mode)
        return reply

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self.transfers
