"""What vLLM's /start_profile and /stop_profile drive: torch's profiler, or on an NPU torch_npu's."""

from importlib import import_module
from typing import Any

from vllm.config import VllmConfig
from vllm.profiler.wrapper import WorkerProfiler


class Profiler(WorkerProfiler):
    """vLLM's base class counts the steps of a delayed or bounded session."""

    def __init__(self, config: VllmConfig, rank: int, on_npu: bool) -> None:
        super().__init__(config.profiler_config)
        self.settings, self.on_npu = config.profiler_config, on_npu
        self.rank_name = f"dp{config.parallel_config.data_parallel_index}_rank{rank}"

    def command(self, is_start: bool, prefix: str | None, **bounds: int | None) -> None:
        if self.settings.profiler is None:
            raise ValueError(
                """Profiling needs --profiler-config '{"profiler": "torch", "torch_profiler_dir": "DIR"}'"""
            )
        if is_start:
            self.name = f"{prefix}_{self.rank_name}" if prefix else self.rank_name
            self.start(**bounds)
        else:
            self.stop()

    def _start(self) -> None:
        settings = self.settings
        tools: Any = import_module("torch_npu.profiler" if self.on_npu else "torch.profiler")
        activities, options, output = [tools.ProfilerActivity.CPU], {}, {}
        if self.on_npu:
            activities.append(tools.ProfilerActivity.NPU)
            # Level 1 adds each operator's shapes and the collectives.
            level = tools.ProfilerLevel.Level1
            options["experimental_config"] = tools._ExperimentalConfig(profiler_level=level)
        else:
            output["use_gzip"] = settings.torch_profiler_use_gzip
        self.unrecorded = settings.wait_iterations + settings.warmup_iterations
        if self.unrecorded:
            options["schedule"] = tools.schedule(
                wait=settings.wait_iterations,
                warmup=settings.warmup_iterations,
                active=settings.active_iterations,
                repeat=1,
            )
        self.session = tools.profile(
            activities=activities,
            record_shapes=settings.torch_profiler_record_shapes,
            profile_memory=settings.torch_profiler_with_memory,
            with_stack=settings.torch_profiler_with_stack,
            with_flops=settings.torch_profiler_with_flops,
            on_trace_ready=tools.tensorboard_trace_handler(settings.torch_profiler_dir, self.name, **output),
            **options,
        )
        self.session.start()

    def _profiler_step(self) -> bool:
        """Whether the coming step is recorded."""
        self.session.step()
        self.unrecorded -= 1
        return self.unrecorded <= 0

    def _stop(self) -> None:
        self.session.stop()
