"""Adjusts vLLM's configuration for this platform, and reads the runtime's options from it."""

import math
from multiprocessing import parent_process

import torch
from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig

from ascend_zoo import registry
from ascend_zoo.kernels import BLOCK_SIZE
from ascend_zoo.log import logger
from ascend_zoo.plugin.chat import choose_chat_format
from ascend_zoo.plugin.refusals import SCHEDULERS, refuse_flags
from ascend_zoo.plugin.settings import Settings
from ascend_zoo.plugin.sizing import settle_layout
from ascend_zoo.runtime.types import Options, Reasoning


def apply_defaults(config: VllmConfig) -> None:
    """Nothing is compiled, and only decode steps are captured."""
    compilation = config.compilation_config
    compilation.mode = CompilationMode.NONE
    if Settings.read(config.additional_config).plain_ops:  # plain torch may wait for the device
        compilation.cudagraph_mode = CUDAGraphMode.NONE
    if config.model_config is None or compilation.cudagraph_mode == CUDAGraphMode.NONE:
        return
    if compilation.cudagraph_mode not in (None, CUDAGraphMode.FULL_DECODE_ONLY):
        logger.info("cudagraph_mode %s runs as FULL_DECODE_ONLY", compilation.cudagraph_mode.name)
    compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY


def check_and_update(config: VllmConfig) -> None:
    if config.parallel_config.worker_cls == "auto":
        config.parallel_config.worker_cls = "ascend_zoo.plugin.worker.Worker"
    if config.model_config is None:
        return
    registry.model_class(config.model_config.architectures)
    refuse_flags(config)
    if config.lora_config:
        config.scheduler_config.scheduler_cls = SCHEDULERS[bool(config.scheduler_config.async_scheduling)]
    settings = Settings.read(config.additional_config)
    config.additional_config = settings.model_dump()  # so that workers need none of this host's variables
    choose_chat_format(config.model_config)
    # vLLM calls again in the engine's process, once a hybrid model's larger block size is set.
    if config.cache_config.num_gpu_blocks is None:
        config.cache_config.block_size = BLOCK_SIZE
    if parent_process() is None:
        if config.parallel_config.enable_eplb or settings.eplb_config:
            logger.warning("Expert load balancing is not implemented: every expert stays in its first place")
        settle_layout(config, runtime_options(config))


def runtime_options(config: VllmConfig) -> Options:
    model, drafts, reasoning = config.model_config, config.num_speculative_tokens, None
    if (marks := config.reasoning_config) and marks.reasoning_start_token_ids:
        reasoning = Reasoning(
            marks.reasoning_start_token_ids,
            marks.natural_reasoning_end_token_ids,
            marks.reasoning_end_token_ids,
        )
    compilation = config.compilation_config
    sizes = compilation.decode_cudagraph_capture_request_sizes or ()
    most_tokens = compilation.max_decode_cudagraph_capture_tokens or math.inf
    return Options(
        max_requests=config.scheduler_config.max_num_seqs,
        max_tokens=config.scheduler_config.max_num_batched_tokens,
        max_length=model.max_model_len,
        drafts=drafts,
        graph_sizes=[size for size in sizes if size * (1 + drafts) <= most_tokens],
        logprobs_mode=model.logprobs_mode,
        reasoning=reasoning,
        seed=model.seed
        + (config.parallel_config.data_parallel_index << 32),  # replicas must not sample alike
        state_dtype=torch.float32
        if config.cache_config.mamba_ssm_cache_dtype == "float32"
        else torch.bfloat16,
        prefix_caching=config.cache_config.enable_prefix_caching,
    )
