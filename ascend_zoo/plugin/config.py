"""Adjusts vLLM's configuration for this platform, and reads the runtime's options from it."""

import logging
import os
from multiprocessing import parent_process
from pathlib import Path

import torch
from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig

from ascend_zoo import registry
from ascend_zoo.checkpoint.folder import check_folder
from ascend_zoo.kernels import BLOCK_SIZE
from ascend_zoo.log import logger
from ascend_zoo.plugin import compat
from ascend_zoo.plugin.chat import choose_chat_format
from ascend_zoo.plugin.migration import Note, review_keys, review_variables
from ascend_zoo.plugin.offload_config import accept_offloading, settle_offloading
from ascend_zoo.plugin.refusals import flag_faults
from ascend_zoo.plugin.scheduler_choice import choose_scheduler
from ascend_zoo.plugin.settings import Settings
from ascend_zoo.plugin.sizing import settle_layout
from ascend_zoo.runtime.types import Options, Reasoning


def apply_defaults(config: VllmConfig) -> None:
    """Nothing is compiled, and only decode steps are captured."""
    compilation = config.compilation_config
    compilation.mode = CompilationMode.NONE
    if config.model_config is None:
        return
    draft = config.speculative_config and config.speculative_config.draft_model_config
    for name in {
        config.model_config.model,
        config.model_config.tokenizer,
        (draft or config.model_config).model,
    }:
        check_folder(Path(name))
    accept_offloading(config)
    if not wants_graphs(config):
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        return
    if compilation.cudagraph_mode not in (None, CUDAGraphMode.FULL_DECODE_ONLY):
        logger.info("cudagraph_mode %s runs as FULL_DECODE_ONLY", compilation.cudagraph_mode.name)
    compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY


def wants_graphs(config: VllmConfig) -> bool:
    settings, mode = Settings.read(config.additional_config), config.compilation_config.cudagraph_mode
    if settings.plain_ops or config.model_config.enforce_eager:  # plain torch may wait for the device
        return False
    if settings.torchair_graph_config.enabled:  # in vllm-ascend it took the place of cudagraph_mode
        return True
    return config.optimization_level > 0 if mode is None else mode != CUDAGraphMode.NONE


def review(config: VllmConfig) -> list[Note]:
    """The settings of a launch that are ignored. Those that are refused raise, all in one error."""
    notes = [*review_keys(config.additional_config, Settings.model_fields), *review_variables(os.environ)]
    faults = [*flag_faults(config), *(note.text for note in notes if note.verdict == "refused")]
    if (
        config.model_config.enforce_eager
        and Settings.read(config.additional_config).torchair_graph_config.enabled
    ):
        faults.append("torchair_graph_config asks for graphs and --enforce-eager for none; drop one.")
    if faults:
        raise ValueError("\n".join(faults))
    if config.parallel_config.enable_eplb:
        text = "Ignoring --enable-eplb. Experts are not balanced; each stays in its first place."
        notes.append(Note("--enable-eplb", "costly", text))
    if config.speculative_config and config.speculative_config.enforce_eager:
        text = "Ignoring --speculative-config enforce_eager. Drafting is part of the step's graph."
        notes.append(Note("enforce_eager", "ignored", text))
    return notes


def warn_of_eager_batches(config: VllmConfig, options: Options) -> None:
    """Capture sizes count tokens, so with drafts a list easily stops short of the largest batch."""
    covered = max(options.graph_sizes or [0])
    most = options.most_decodes
    if wants_graphs(config) and covered < most:
        logger.warning(
            "Decode batches of more than %d requests have no graph and will be slow; "
            "add %d to cudagraph_capture_sizes, or leave the sizes out",
            covered,
            most * options.width,
        )


def check_and_update(config: VllmConfig) -> None:
    if config.parallel_config.worker_cls == "auto":
        config.parallel_config.worker_cls = "ascend_zoo.plugin.worker.Worker"
    if config.model_config is None:
        return
    registry.model_class(config.model_config.architectures)
    notes = review(config)
    # vLLM calls again with the same configuration, and each of several API servers builds its own.
    repeated = config.parallel_config._api_process_count > 1 and parent_process() is not None
    settled = repeated or config.scheduler_config.scheduler_cls is not None
    choose_scheduler(config)
    settings = Settings.read(config.additional_config)
    config.additional_config = settings.model_dump()  # so that workers need none of this host's variables
    choose_chat_format(config.model_config)
    # vLLM calls again in the engine's process, once a hybrid model's larger block size is set.
    if config.cache_config.num_gpu_blocks is None:
        config.cache_config.block_size = BLOCK_SIZE
    if not settled:
        for note in notes:
            logger.log(logging.WARNING if note.verdict == "costly" else logging.INFO, "%s", note.text)
        settle_layout(config, runtime_options(config))
        warn_of_eager_batches(config, runtime_options(config))
    settle_offloading(config, runtime_options(config))


def graph_requests(config: VllmConfig) -> list[int]:
    """The numbers of requests for which a decode step is captured."""
    scheduler = config.scheduler_config
    width = 1 + config.num_speculative_tokens
    torchair = Settings.read(config.additional_config).torchair_graph_config
    if torchair.enabled and torchair.graph_batch_sizes and wants_graphs(config):
        most = min(scheduler.max_num_seqs, scheduler.max_num_batched_tokens // width)
        return sorted({size for size in torchair.graph_batch_sizes if size < most} | {most})
    return compat.graph_sizes(config)


def runtime_options(config: VllmConfig) -> Options:
    model, drafts, reasoning = config.model_config, config.num_speculative_tokens, None
    if (marks := config.reasoning_config) and marks.reasoning_start_token_ids:
        reasoning = Reasoning(
            marks.reasoning_start_token_ids,
            marks.natural_reasoning_end_token_ids,
            marks.reasoning_end_token_ids,
        )
    return Options(
        max_requests=config.scheduler_config.max_num_seqs,
        max_tokens=config.scheduler_config.max_num_batched_tokens,
        max_length=model.max_model_len,
        drafts=drafts,
        graph_sizes=graph_requests(config),
        logprobs_mode=model.logprobs_mode,
        reasoning=reasoning,
        seed=model.seed
        + (config.parallel_config.data_parallel_index << 32),  # replicas must not sample alike
        state_dtype=torch.float32
        if config.cache_config.mamba_ssm_cache_dtype == "float32"
        else torch.bfloat16,
        prefix_caching=config.cache_config.enable_prefix_caching,
    )
