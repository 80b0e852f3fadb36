"""vLLM's entry points. Every vLLM process imports this file, in the middle of importing vLLM itself."""

from ascend_zoo.plugin.choice import wanted_device


def choose_platform() -> str | None:
    """vLLM swallows errors raised here, so a broken host is reported when the platform is imported."""
    return None if wanted_device() == "off" else "ascend_zoo.plugin.platform.AscendPlatform"


def register_models() -> None:
    if wanted_device() != "off":
        from ascend_zoo.registry import register

        register()
