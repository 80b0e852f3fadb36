"""A trial conversation, put through a server's tokenizer, chat template and tool-call parser."""

import json
from argparse import Namespace
from contextlib import suppress
from os.path import commonprefix
from pathlib import Path
from typing import Any

from vllm.config import ModelConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.tool_parsers import ToolParserManager

NAME, ARGUMENTS = "get_weather", {"city": "Harbin"}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": NAME, "description": "Today's", "parameters": PARAMETERS}}]
QUESTION = [{"role": "user", "content": "Is it snowing?"}]


class Conversation:
    def __init__(self, model: ModelConfig, arguments: Namespace) -> None:
        self.tokenizer = cached_tokenizer_from_config(model)
        self.settings: dict[str, Any] = dict(arguments.default_chat_template_kwargs or {})
        if given := arguments.chat_template:
            with suppress(OSError):  # the flag takes a file or the template itself
                given = Path(given).read_text()
            self.settings["chat_template"] = given
        built_in = model.tokenizer_mode == "deepseek_v32"
        self.has_template = bool(given or built_in or getattr(self.tokenizer, "chat_template", None))

    def render(self, messages: list[Any] = QUESTION, **settings: Any) -> str:
        return self.tokenizer.apply_chat_template(messages, **self.settings | settings, tokenize=False)

    def tool_call(self) -> str | None:
        """A tool call as the chat template renders it, and so as the model would. None if it renders none."""
        for arguments in (ARGUMENTS, json.dumps(ARGUMENTS)):  # templates differ in which they take
            call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": NAME, "arguments": arguments}}
            with suppress(Exception):
                prompt = self.render(tools=TOOLS, add_generation_prompt=True)
                answered = [*QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
                whole = self.render(answered, tools=TOOLS, add_generation_prompt=False)
                shared = commonprefix([prompt, whole])  # noqa: RUF071  # may end in the start of a marker
                reply = whole[len(shared.rstrip("<")) :]
                if NAME in reply:
                    return reply.partition(self.tokenizer.eos_token)[0]
        return None

    def reads(self, parser: str, reply: str) -> bool:
        request = ChatCompletionRequest(messages=QUESTION, tools=TOOLS, tool_choice="auto")
        with suppress(Exception):  # a parser refuses a tokenizer that lacks its markers
            reader = ToolParserManager.get_tool_parser(parser)(self.tokenizer, request.tools)
            (call,) = reader.extract_tool_calls(reply, request).tool_calls
            return (call.function.name, json.loads(call.function.arguments)) == (NAME, ARGUMENTS)
        return False

    def readers(self, reply: str) -> list[str]:
        return [parser for parser in ToolParserManager.list_registered() if self.reads(parser, reply)]
