"""The runtime's options, read from vLLM's configuration."""

import torch
from vllm.config import CUDAGraphMode, VllmConfig

from ascend_zoo.plugin import compat
from ascend_zoo.plugin.settings import Settings
from ascend_zoo.runtime.types import Options, Reasoning


def wants_graphs(config: VllmConfig) -> bool:
    settings, mode = Settings.read(config.additional_config), config.compilation_config.cudagraph_mode
    if settings.plain_ops or config.model_config.enforce_eager:  # plain torch may wait for the device
        return False
    if settings.torchair_graph_config.enabled:  # in vllm-ascend it took the place of cudagraph_mode
        return True
    return config.optimization_level > 0 if mode is None else mode != CUDAGraphMode.NONE


def graph_requests(config: VllmConfig) -> list[int]:
    """The numbers of requests for which a decode step is captured."""
    torchair = Settings.read(config.additional_config).torchair_graph_config
    if torchair.enabled and torchair.graph_batch_sizes and wants_graphs(config):
        # The runtime cuts each size to the largest batch that can decode.
        return [*torchair.graph_batch_sizes, config.scheduler_config.max_num_seqs]
    return compat.graph_sizes(config)


def runtime_options(config: VllmConfig) -> Options:
    model, drafts, reasoning = config.model_config, config.num_speculative_tokens, None
    if (marks := config.reasoning_config) and marks.reasoning_start_token_ids:
        reasoning = Reasoning(
            marks.reasoning_start_token_ids,
            marks.natural_reasoning_end_token_ids,
            marks.reasoning_end_token_ids,
        )
    replica, state = config.parallel_config.data_parallel_index, config.cache_config.mamba_ssm_cache_dtype
    return Options(
        max_requests=config.scheduler_config.max_num_seqs,
        max_tokens=config.scheduler_config.max_num_batched_tokens,
        max_length=model.max_model_len,
        drafts=drafts,
        graph_sizes=graph_requests(config),
        logprobs_mode=model.logprobs_mode,
        reasoning=reasoning,
        seed=model.seed + (replica << 32),  # replicas must not sample alike
        state_dtype=torch.float32 if state == "float32" else torch.bfloat16,
        prefix_caching=config.cache_config.enable_prefix_caching,
    )
