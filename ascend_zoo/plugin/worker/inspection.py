"""What `ascend-zoo gate` asks of the workers of a server that it started: a --worker-extension-cls."""

from typing import Any

from ascend_zoo.plugin.config.settings import Settings
from ascend_zoo.runtime.tracing import Tracer


class Inspection:
    """vLLM mixes this into the Worker. Arguments arrive as strings, and results leave as JSON."""

    def gate_settings(self: Any) -> dict[str, Any]:
        config, runner = self.vllm_config, self.runner
        settings = Settings.read(config.additional_config)
        return {
            "device": self.current_platform.get_device_name(),
            "block_size": runner.caches.block_size,
            "max_num_seqs": runner.options.max_requests,
            "fp8_weights": settings.fp8_weights,
            "int8_caches": settings.int8_caches,
            "speculation": config.speculative_config and config.speculative_config.method,
            "overrides": config.model_config.hf_overrides or {},
        }

    def start_trace(self: Any, first: str, stride: str) -> None:
        self.tracer = Tracer(self.runner, int(first), int(stride))

    def stop_trace(self: Any) -> list[tuple[int, list[list[float]]]]:
        """Each pipeline stage's layers, from one of its ranks."""
        streams = self.tracer.stop()
        return list(streams.items()) if self.ranks.mesh.tp.rank == 0 else []
