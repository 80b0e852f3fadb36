"""Which of the classes in scheduler.py a configuration needs."""

from vllm.config import VllmConfig

from ascend_zoo.plugin.settings import Settings

MODULE = "ascend_zoo.plugin.scheduler"


def choose_scheduler(config: VllmConfig) -> None:
    first = Settings.read(config.additional_config).ascend_scheduler_config.enabled
    scheduling, name = config.scheduler_config, "PrefillFirst" if first else "Scheduler"
    chosen = f"{MODULE}.{'Async' if scheduling.async_scheduling else ''}{name}"
    if scheduling.scheduler_cls not in (None, chosen):
        raise ValueError("ascend-zoo does not support --scheduler-cls; drop it.")
    scheduling.scheduler_cls = chosen
