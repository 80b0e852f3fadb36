"""What happens under a vLLM release that has not been tested: a warning, or one error."""

import importlib
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import vllm

from ascend_zoo import plugin
from ascend_zoo.log import logger

TESTED = ("0.34", "0.35", "0.36")


@cache
def check_release() -> None:
    """An untested release must at least have all that the plugin imports, before a model loads."""
    if ".".join(vllm.__version__.split(".")[:2]) in TESTED:
        return
    with explain_missing_interfaces():
        for module in pkgutil.walk_packages(plugin.__path__, f"{plugin.__name__}."):
            importlib.import_module(module.name)
    logger.warning(
        "vLLM %s is untested with this ascend-zoo, which supports %s", vllm.__version__, ", ".join(TESTED)
    )


@contextmanager
def explain_missing_interfaces() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        if lacking_module(error).partition(".")[0] != "vllm":
            raise
        raise RuntimeError(
            f"vLLM {vllm.__version__} lacks an interface that ascend-zoo needs: {error}. "
            f"Install a supported release (pip install 'vllm=={TESTED[-1]}.*'), or upgrade ascend-zoo."
        ) from None


def lacking_module(error: ImportError | AttributeError) -> str:
    """The module in which a name was not found, or that defines the object that lacks the attribute."""
    if isinstance(error, ImportError):
        return error.name or ""
    return getattr(error.obj, "__module__", None) or getattr(error.obj, "__name__", "")
