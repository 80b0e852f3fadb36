"""Checks a launch's flags, chat template, tensor headers and memory with the server's own start-up code."""

import logging
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch

from ascend_zoo import registry
from ascend_zoo.checkpoint.files.folder import read_json
from ascend_zoo.checkpoint.formats.detect import BlockFp8
from ascend_zoo.cli.doctor.advice import Advice
from ascend_zoo.cli.doctor.files import WEIGHTS, holds, local_folder, named_scheme, usual_format
from ascend_zoo.cli.doctor.fit import Fit
from ascend_zoo.cli.doctor.host import Machine
from ascend_zoo.cli.doctor.report import Report
from ascend_zoo.hub import has_tokenizer
from ascend_zoo.kernels.table import bound, has_nz_caches, ops
from ascend_zoo.log import logger
from ascend_zoo.plugin.planner import command
from ascend_zoo.plugin.planner.planning import Host, Planning
from ascend_zoo.plugin.worker.models import explain_missing_mtp
from ascend_zoo.runtime.device import generation
from ascend_zoo.runtime.memory.dry_run import DryRun

OWN_FLAGS = ("--hardware", "--pair", "--time", "--json", "--report")
FOLDER_ERROR = "argument model_tag: "  # argparse's prefix when the plugin rejects the folder's JSON files
# Splits an error message into its cause and its remedy, which starts with one of these words
REMEDY = re.compile(
    r"[;.] (?=(add|check|choose|convert|download|drop|give|keep|lower|mend|move|quantize|raise|remove|run|"
    r"serve|set|the nearest|to use|unset|use)\b)",
    re.IGNORECASE,
)
REMEDIES = {
    "flags": "Change that flag or variable, or that key of config.json.",
    "model": "Mend the folder, or give another.",
    "chat": "Mend the tokenizer's files, or give --tokenizer or --chat-template.",
    "tensors": "Download the checkpoint again.",
    "adapters": "Mend the adapter, or take it out of --lora-modules.",
    "memory": "Try another layout, and report this.",
}


@contextmanager
def examined(argv: Sequence[str], machine: Machine, report: Report) -> Iterator[Fit | None]:
    """Yields the launch's plan, or None if a check failed. Operators are shape-only within the block."""
    if machine.is_npu:
        torch.set_num_threads(1)  # the operator trial forks, which is unsafe once a thread pool exists
    with bound("shapes"):
        ops.nz_caches = machine.cann is None or has_nz_caches(machine.cann)
        fit = examine(argv, machine, planning_for(machine), report)
        yield fit if report.passed else None


def planning_for(machine: Machine) -> Planning:
    host = Host(machine.devices, machine.memory, generation(machine.chip)) if machine.devices else None
    return Planning(host, usual_format, elsewhere=bool(host) and not machine.is_npu)


def replan(argv: Sequence[str], machine: Machine, more: list[str]) -> Fit | None:
    """The plan of the launch with `more` flags appended, or None if that is refused."""
    planning = planning_for(machine)
    with suppress(ValueError):
        arguments = command.parse([*argv, *more])
        find_files(arguments)
        fit = Fit(command.configure(arguments, planning), machine, planning, arguments.additional_config)
        fit.stages(fit.layout)  # raises if the model cannot be sharded this way
        return fit
    return None


def configured(argv: Sequence[str], planning: Planning, report: Report) -> tuple[Namespace, Any] | None:
    """vLLM stops at its first fault. To find the rest, try again without the flags that the faults name."""
    dropped: set[str] = set()
    while True:
        before, config = len(report.findings), None
        with checking(report, "flags", dropped):
            arguments = command.parse(argv)
            with checking(report, "model"):
                find_files(arguments)
            if len(report.findings) == before:
                with noting_log(report):
                    config = command.configure(arguments, planning)
        causes = " ".join(each.text for each in report.findings[before:] if each.level == "failure")
        named = {name for name in map(flag_name, argv) if name and mentions(causes, name)}
        if config or not named:
            return (arguments, config) if report.passed else None
        owners = accumulate(list(map(flag_name, argv)), func=lambda owner, name: str(name or owner))
        argv, dropped = (
            [word for word, owner in zip(argv, owners, strict=True) if owner not in named],
            dropped | named,
        )


def flag_name(word: str) -> str:
    """max-model-len for --max_model_len=9, and "" for a value."""
    found = re.match(r"--?([a-zA-Z][\w-]*)", word)
    return found[1].replace("_", "-") if found else ""


def mentions(text: str, name: str) -> bool:
    return bool(re.search(rf"(?<![\w-])-*{name}(?![\w-])", text.replace("_", "-")))


def examine(argv: Sequence[str], machine: Machine, planning: Planning, report: Report) -> Fit | None:
    if not (found := configured(argv, planning, report)):
        return None
    arguments, config = found
    architecture = config.model_config.architectures[0]
    report.ok("launch", "flags", f"vLLM and the plugin accept them, for {architecture}.")
    if usual_format(config.model_config) is not None:
        scheme = named_scheme(config.model_config).upper()
        text = f"With no weights here, --quantization ascend stands for the usual {scheme} checkpoint."
        report.note("launch", "quantization", text)
    with checking(report, "chat"):
        check_chat(config.model_config, arguments, report)
    fit = Fit(config, machine, planning, arguments.additional_config)
    with checking(report, "tensors"):
        check_tensors(fit, report)
        if isinstance(format := fit.unsharded.target.format, BlockFp8):
            report.note("launch", "quantization", f"{format}.")
    with checking(report, "adapters"):
        check_adapters(fit, arguments, report)
    with checking(report, "memory"):
        fit.examine(report, Advice(fit, partial(replan, argv, machine)))
    return fit


@contextmanager
def checking(report: Report, subject: str, dropped: Iterable[str] = ()) -> Iterator[None]:
    """Report an exception that would stop the server as a failure of `subject`, with a remedy.

    A fault that names a `dropped` flag is left out, as it comes from dropping that flag.
    """
    try:
        yield
    except Exception as error:
        for fault in command.faults(error, OWN_FLAGS):
            if any(mentions(fault, name) for name in dropped):
                continue
            if fault.startswith(FOLDER_ERROR):
                subject, fault = "model", fault.removeprefix(FOLDER_ERROR)
            cause, remedy = cause_and_remedy(fault, REMEDIES[subject])
            if not any(finding.text == cause for finding in report.findings):
                report.fail("launch", subject, cause, remedy)


def cause_and_remedy(fault: str, otherwise: str) -> tuple[str, str]:
    if found := REMEDY.search(fault):
        remedy = fault[found.end() :]
        return sentence(fault[: found.start()]), sentence(remedy[0].upper() + remedy[1:])
    return sentence(fault), otherwise


def sentence(text: str) -> str:
    return text.rstrip(". ") + "."


@contextmanager
def noting_log(report: Report) -> Iterator[None]:
    """Turn the plugin's start-up log, such as the settings that it ignores, into notes in the report."""

    def note(record: logging.LogRecord) -> bool:
        if not any(finding.text == record.getMessage() for finding in report.findings):
            report.note("launch", "settings", record.getMessage())
        return False

    logger.addFilter(note)  # vLLM's logging set-up would remove a handler
    try:
        yield
    finally:
        logger.removeFilter(note)


def find_files(arguments: Namespace) -> None:
    """Replace hub names by folders, and refuse an unknown architecture before vLLM spends 20 s on it."""
    name, cache = arguments.model, arguments.download_dir
    folder = local_folder(name, arguments.revision, cache)
    arguments.model = str(folder)
    if (draft := arguments.speculative_config) and draft.get("model") not in (None, "ngram", "[ngram]"):
        own = draft["model"] != name
        draft["model"] = str(local_folder(draft["model"], draft.get("revision"), cache) if own else folder)
    tokenizer = folder
    if arguments.tokenizer:
        tokenizer = local_folder(arguments.tokenizer, arguments.tokenizer_revision, cache)
    arguments.tokenizer = str(tokenizer)
    if not (has_tokenizer(tokenizer) or arguments.skip_tokenizer_init):
        if holds(folder, *WEIGHTS):
            raise ValueError(f"{tokenizer} has no tokenizer; download its files, or give --tokenizer")
        arguments.skip_tokenizer_init = True
        # A reasoning parser needs a tokenizer, so move it to the setting where vLLM checks only its name.
        if parser := arguments.reasoning_parser:
            arguments.structured_outputs_config.reasoning_parser, arguments.reasoning_parser = parser, ""
    settings = Path(arguments.hf_config_path or folder) / "config.json"
    if not settings.is_file():
        raise ValueError(f"{settings.parent} has no config.json; give the folder that holds the model's own")
    overrides = arguments.hf_overrides if isinstance(arguments.hf_overrides, dict) else {}
    if architectures := (read_json(settings) | overrides).get("architectures"):
        registry.model_class(architectures)


def check_chat(model: Any, arguments: Namespace, report: Report) -> None:
    if model.skip_tokenizer_init:
        text = "The chat template and tool parser are not checked, as there is no tokenizer."
        report.note("launch", "chat", text)
        return
    from ascend_zoo.plugin.planner.command import Conversation

    conversation = Conversation(model, arguments)
    if len(conversation.tokenizer) <= len(conversation.tokenizer.all_special_ids):
        raise ValueError(f"{model.tokenizer} has no tokenizer; download its files, or give --tokenizer")
    if not conversation.has_template:
        text = "There is no chat template, so /v1/chat/completions will answer with an error."
        report.warn("launch", "chat", text, "Give --chat-template, or use /v1/completions.")
        return
    conversation.render(add_generation_prompt=True)
    text = f"The tokenizer loads in mode {model.tokenizer_mode}, and its template renders."
    report.ok("launch", "chat", text)
    if not (parser := arguments.tool_call_parser):
        return
    if not arguments.enable_auto_tool_choice:
        text = "Without --enable-auto-tool-choice, "
        text += "a request that leaves the choice of tool open gets an error."
        report.warn("launch", "tool calls", text, "Add that flag.")
    elif (reply := conversation.tool_call()) is None:
        text = "The chat template writes no tool calls, so the parser could not be tried."
        report.warn("launch", "tool calls", text, "Give a --chat-template that has tools.")
    elif reply:
        if conversation.reads(parser, reply):
            report.ok("launch", "tool calls", f"{parser} reads a call as the chat template writes it.")
        elif readers := conversation.readers(reply):
            text = f"{parser} cannot read a call as the chat template writes it, so clients would get text."
            report.fail("launch", "tool calls", text, f"Use --tool-call-parser {' or '.join(readers)}.")
        else:
            text = f"No parser reads a call as the chat template writes it: {reply!r}"
            report.warn("launch", "tool calls", text, "Try a call once the server is up.")


def check_tensors(fit: Fit, report: Report) -> None:
    if not holds(Path(fit.config.model_config.model), *WEIGHTS):
        report.note("launch", "tensors", "Not checked, as the folder has no weights.")
        return
    models = fit.unsharded
    for source, loader in models.loaders:
        if not holds(Path(source.model), *WEIGHTS):
            report.note("launch", "tensors", f"Not checked in {source.model}, which has no weights.")
            continue
        with explain_missing_mtp(models.target):
            files = loader.open(Path(source.model))
        text = f"The headers of {len(files.stored):,} in {source.model} fit the model."
        report.ok("launch", "tensors", text)


def check_adapters(fit: Fit, arguments: Namespace, report: Report) -> None:
    has_files = holds(Path(fit.config.model_config.model), *WEIGHTS)
    for module in (fit.config.lora_config and arguments.lora_modules) or ():
        if has_files or Path(module.path).is_dir():
            adapters = DryRun(fit.unsharded.target, None, fit.options).runner.adapters
            assert adapters
            _, contents = adapters.read(str(local_folder(module.path, None, None).absolute()))
            report.ok(
                "launch", "adapters", f"{module.name} fits the model, in {len(contents.entries)} layers."
            )
        else:
            report.note("launch", "adapters", f"{module.name} is not checked, as {module.path} is not here.")
