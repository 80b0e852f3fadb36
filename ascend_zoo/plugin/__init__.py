"""vLLM's entry points."""


def platform() -> None:
    pass


def register_models() -> None:
    pass
