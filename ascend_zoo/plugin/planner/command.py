"""Parses a `vllm serve` command line and builds its configuration, without starting anything."""

from argparse import Namespace
from collections.abc import Sequence
from copy import deepcopy
from functools import cache
from typing import NoReturn

from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import (
    init_parser_plugin,
    make_arg_parser,
    validate_api_server_args,
    validate_parsed_serve_args,
)
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from ascend_zoo.plugin.planner.planning import Planning


class Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


@cache
def parser() -> Parser:
    """Building it also loads vLLM's plugins, and so registers our models."""
    top = Parser(prog="vllm")
    make_arg_parser(top.add_subparsers(dest="subparser").add_parser("serve"))
    return top


def parse(words: Sequence[str]) -> Namespace:
    """`words` are the arguments after `vllm serve`."""
    arguments = deepcopy(parser().parse_args(["serve", *words]))  # vLLM changes the parser's defaults
    arguments.model = arguments.model_tag or arguments.model
    validate_parsed_serve_args(arguments)
    return arguments


def configure(arguments: Namespace, planning: Planning | None = None) -> VllmConfig:
    additional = arguments.additional_config | {"planning": planning}
    engine = AsyncEngineArgs.from_cli_args(Namespace(**vars(arguments) | {"additional_config": additional}))
    if not arguments.headless:
        init_parser_plugin(arguments)
        validate_api_server_args(arguments)
    return engine.create_engine_config(UsageContext.OPENAI_API_SERVER, headless=arguments.headless)
