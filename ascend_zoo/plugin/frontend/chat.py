"""DeepSeek V3.2 and V3.2-Exp share an architecture but not a chat format, and vLLM assumes V3.2's."""

import json
from multiprocessing import parent_process

from vllm.config import ModelConfig
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

from ascend_zoo.log import logger

EXP_TOOL_MARKER = "tool▁calls▁begin"  # in V3.1's template, which V3.2-Exp ships. V3.2 ships none
TOOLS = (
    "For tool calls and reasoning add --enable-auto-tool-choice --reasoning-parser deepseek_v3 "
    "--tool-call-parser"
)


def has_exp_template(model: ModelConfig) -> bool:
    markers = EXP_TOOL_MARKER, json.dumps(EXP_TOOL_MARKER)[1:-1]  # JSON may escape it
    for name in ("chat_template.jinja", "tokenizer_config.json"):
        text = get_hf_file_bytes(name, model.tokenizer, model.tokenizer_revision)
        if text and any(marker.encode() in text for marker in markers):
            return True
    return False


def choose_chat_format(model: ModelConfig, *, chosen: bool) -> None:
    if model.tokenizer_mode != "deepseek_v32" or chosen or model.skip_tokenizer_init:
        return
    if has_exp_template(model):
        model.tokenizer_mode = "hf"
        logger.info(
            "This checkpoint has V3.2-Exp's chat template: using --tokenizer-mode hf. %s deepseek_v31", TOOLS
        )
    elif parent_process() is None:
        logger.info(
            "This checkpoint has no V3.2-Exp chat template, so chat takes V3.2's format. %s deepseek_v32. "
            "If it is V3.2-Exp, use --tokenizer-mode hf, its --chat-template and deepseek_v31.",
            TOOLS,
        )
