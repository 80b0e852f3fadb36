"""The package's logger. As a child of vLLM's by name, it shares that format and level without an import."""

import logging

logger = logging.getLogger("vllm.ascend_zoo")
