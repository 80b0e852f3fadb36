"""Every difference between the supported vLLM releases, each chosen by feature. See docs/upstream.md."""

import math
import os
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.v1 import kv_cache_interface
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.outputs import ModelRunnerOutput

from ascend_zoo.runtime import graphs
from ascend_zoo.runtime.requests import NO_DRAFT, Requests
from ascend_zoo.runtime.types import Options

# Since 0.35 a cache names its manager. Before, the class of its spec did.
NAMED_MANAGERS = hasattr(kv_cache_interface, "KVCacheGroup")
INDEXED_OUTPUT = "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__
ABSENT = object()


def choose_scheduler_dialect() -> None:
    """0.33 has a second dialect, for its old runner, and takes it where Triton is missing."""
    variable = "VLLM_USE_V2_MODEL_RUNNER"
    if variable in envs.environment_variables and os.environ.setdefault(variable, "1") != "1":
        raise ValueError(f"ascend-zoo does not support {variable}={os.environ[variable]}; unset it.")


def setting(owner: Any, path: str) -> Any:
    """The value at a dotted path, or ABSENT in a release that lacks the setting."""
    return reduce(lambda found, name: getattr(found, name, ABSENT), path.split("."), owner)


def memory_share(config: VllmConfig) -> float:
    """--gpu-memory-utilization. Since 0.34 the field is None unless given."""
    cache = config.cache_config
    return getattr(cache, "resolved_gpu_memory_utilization", cache.gpu_memory_utilization)


def default_graph_sizes(config: VllmConfig) -> None:
    """Unless sizes are given, graphs reach the largest batch that can decode, so that none runs eagerly."""
    compilation, scheduler = config.compilation_config, config.scheduler_config
    if compilation.cudagraph_capture_sizes is not None or compilation.max_cudagraph_capture_size is not None:
        return
    options = Options(
        scheduler.max_num_seqs, scheduler.max_num_batched_tokens, 0, drafts=config.num_speculative_tokens
    )
    if not hasattr(compilation, "decode_cudagraph_capture_request_sizes"):  # 0.33 counts in tokens
        compilation.cudagraph_capture_sizes = [size * options.width for size in graphs.graph_sizes(options)]
    elif compilation.decode_cudagraph_capture_request_sizes is None:
        most = min(options.max_requests, compilation.max_decode_cudagraph_capture_requests or math.inf)
        sizes = graphs.graph_sizes(replace(options, max_requests=int(most)))
        compilation.decode_cudagraph_capture_request_sizes = sizes


def graph_sizes(config: VllmConfig) -> list[int]:
    """The batches to capture, in requests."""
    compilation, width = config.compilation_config, 1 + config.num_speculative_tokens
    if not compilation.cudagraph_capture_sizes:
        return []
    if hasattr(compilation, "decode_cudagraph_capture_request_sizes"):
        sizes = compilation.decode_cudagraph_capture_request_sizes
        most_tokens = compilation.max_decode_cudagraph_capture_tokens or math.inf
    else:
        most = config.scheduler_config.max_num_seqs
        sizes = {min(math.ceil(tokens / width), most) for tokens in compilation.cudagraph_capture_sizes}
        most_tokens = compilation.max_cudagraph_capture_size
    return sorted(size for size in sizes if size * width <= most_tokens)


def align_states(config: VllmConfig) -> None:
    """Before 0.35 the scheduler must be told to end prefill chunks where states are kept."""
    if hasattr(cache := config.cache_config, "mamba_cache_mode"):
        cache.mamba_cache_mode = state_mode(cache.enable_prefix_caching)


def state_mode(prefix_caching: bool) -> str:
    return "align" if prefix_caching else "none"


class OlderCalls:
    """The worker's methods under the names that they had before 0.35."""

    def get_kv_cache_spec(self: Any) -> dict[str, Any]:
        return self.get_kv_cache_layer_configs()


def declare_pages(**fields: Any) -> Any:
    if NAMED_MANAGERS:
        return managers.FullAttentionManager.layer_config(kv_cache_interface.AttentionSpec(**fields))
    return kv_cache_interface.FullAttentionSpec(**fields)


def declare_state(span: int, size: int, options: Options) -> Any:
    spec = MambaSpec(span, ((size,),), (torch.int8,))
    if NAMED_MANAGERS:
        return managers.MambaManager.layer_config(
            spec, enable_prefix_caching=options.prefix_caching, num_speculative_blocks=options.drafts
        )
    mode = state_mode(options.prefix_caching)
    return replace(spec, mamba_cache_mode=mode, num_speculative_blocks=options.drafts)


def is_state(declared: Any) -> bool:
    return isinstance(declared.spec if NAMED_MANAGERS else declared, MambaSpec)


def cache_group(declared: dict[str, Any]) -> Any:
    """Declared caches that share a block table: paged ones, or one state."""
    if NAMED_MANAGERS:
        return kv_cache_interface.KVCacheGroup.from_layers(declared)
    spec = next(iter(declared.values()))
    if not is_state(spec):
        spec = kv_cache_interface.UniformTypeKVCacheSpecs.from_specs(declared)
    return kv_cache_interface.KVCacheGroupSpec(list(declared), spec)


def block_bytes(group: Any) -> int:
    return (group if NAMED_MANAGERS else group.kv_cache_spec).page_size_bytes


def row_index(ids: list[str]) -> dict[str, Any]:
    """0.33 wants each request's row in a step's result."""
    return {"req_id_to_index": {name: row for row, name in enumerate(ids)}} if INDEXED_OUTPUT else {}


def forbid_prefix_hits(request: Any) -> None:
    """0.33 reads the first of these, and later releases the second."""
    request.skip_reading_prefix_cache, request.prefix_cache_hit_limit = True, 0


def report_failed_jobs(progress: Any, jobs: Iterable[int]) -> None:
    """0.33 takes every offloading job for a success, and would serve blocks that were never copied."""
    if not hasattr(progress, "failed_jobs"):
        raise RuntimeError("A copy to or from host memory failed; vLLM 0.34 and later recover from that")
    progress.failed_jobs.update(jobs)


def reject_unseen_drafts(step: SchedulerOutput, table: Requests) -> None:
    """Before 0.35, vLLM shows drafts to the grammars only in a step that waits for the one before it.

    In any other, the masks that follow a draft allow every token, so no draft may stand.
    """
    if hasattr(step, "has_structured_output_spec_decode"):
        return
    if step.pending_structured_output_tokens or not step.has_structured_output_requests:
        return
    cached = step.scheduled_cached_reqs
    for name, start in zip(cached.req_ids, cached.num_computed_tokens, strict=True):
        if -1 in (drafts := step.scheduled_spec_decode_tokens.get(name, ())):
            end = start + step.num_scheduled_tokens[name]
            with torch.inference_mode():
                table.history[table.by_id[name].seat, end - len(drafts) : end].fill_(NO_DRAFT)
