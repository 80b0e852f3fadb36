"""Which of the classes in scheduler.py a configuration needs. Without a need, vLLM's own serves."""

from vllm.config import VllmConfig

from ascend_zoo.plugin.settings import Settings

MODULE = "ascend_zoo.plugin.scheduler"


def choose_scheduler(config: VllmConfig) -> None:
    if Settings.read(config.additional_config).ascend_scheduler_config.enabled:
        name, reason = "PrefillFirst", "ascend_scheduler_config"
    elif config.lora_config:
        name, reason = "Scheduler", "--enable-lora"
    else:
        return
    scheduling = config.scheduler_config
    chosen = f"{MODULE}.{'Async' if scheduling.async_scheduling else ''}{name}"
    if scheduling.scheduler_cls not in (None, chosen):
        raise ValueError(f"ascend-zoo does not support --scheduler-cls with {reason}; drop one of them.")
    scheduling.scheduler_cls = chosen
