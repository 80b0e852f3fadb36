"""The launch, by way of the code that configures a real server: flags, chat, tensor headers and memory."""

import logging
import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from ascend_zoo import registry
from ascend_zoo.checkpoint.files.folder import read_json
from ascend_zoo.cli.doctor.advice import Advice
from ascend_zoo.cli.doctor.files import WEIGHTS, ByRecipe, holds, local_folder, usual_w8a8
from ascend_zoo.cli.doctor.fit import Fit
from ascend_zoo.cli.doctor.host import Machine
from ascend_zoo.cli.doctor.report import Report
from ascend_zoo.gates.hub import has_tokenizer
from ascend_zoo.kernels.table import bound, has_nz_caches, ops
from ascend_zoo.log import logger
from ascend_zoo.plugin.planner import command
from ascend_zoo.plugin.planner.planning import Host, Planning
from ascend_zoo.plugin.worker.models import naming_mtp
from ascend_zoo.runtime.device import generation
from ascend_zoo.runtime.memory.dry_run import DryRun

# Flags of older scripts, which vLLM's parser no longer knows
REPLACED = {
    "--rope-scaling": """use --hf-overrides '{"rope_parameters": {...}}'""",
    "--cuda-graph-sizes": """use --compilation-config '{"cudagraph_capture_sizes": [...]}'""",
    "--guided-decoding-backend": """use --structured-outputs-config '{"backend": ...}'""",
    "--enable-reasoning": "drop it, and keep --reasoning-parser",
}
NOT_JSON = "is not JSON; use double quotes inside it, and single quotes around it"
OF_THE_FOLDER = "argument model_tag: "  # the plugin checks its JSON files while the flags are parsed
# Where a message turns from its cause to its remedy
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
def examined(words: Sequence[str], machine: Machine, report: Report) -> Iterator[Fit | None]:
    """The plan of a launch that passes. Its assumptions hold for the length of the `with` block."""
    if machine.is_npu:
        torch.set_num_threads(1)  # the ranks that try the operators are forks, which a thread pool forbids
    with bound("shapes"):
        ops.nz_caches = machine.cann is None or has_nz_caches(machine.cann)
        fit = examine(words, machine, planning_for(machine), report)
        yield fit if report.passed else None


def planning_for(machine: Machine) -> Planning:
    host = Host(machine.devices, machine.memory, generation(machine.chip)) if machine.devices else None
    return Planning(host, usual_w8a8, elsewhere=bool(host) and not machine.is_npu)


def replan(words: Sequence[str], machine: Machine, more: list[str]) -> Fit | None:
    """The launch with more flags after its own, or None if that is refused."""
    planning = planning_for(machine)
    with suppress(ValueError):
        arguments = command.parse([*words, *more])
        find_files(arguments)
        fit = Fit(command.configure(arguments, planning), machine, planning, arguments.additional_config)
        fit.stages(fit.layout)  # a split that is impossible is refused here
        return fit
    return None


def examine(words: Sequence[str], machine: Machine, planning: Planning, report: Report) -> Fit | None:
    with checking(report, "flags"):
        arguments = command.parse(words)
    if report.passed:
        with checking(report, "model"):
            find_files(arguments)
    if report.passed:
        with checking(report, "flags"), noting_log(report):
            config = command.configure(arguments, planning)
    if not report.passed:
        return None
    report.ok(
        "launch", "flags", f"vLLM and the plugin accept them, for {config.model_config.architectures[0]}."
    )
    if isinstance(usual_w8a8(config.model_config), ByRecipe):
        report.note("launch", "quantization", "The folder describes none, so the usual W8A8 is assumed.")
    with checking(report, "chat"):
        check_chat(config.model_config, arguments, report)
    fit = Fit(config, machine, planning, arguments.additional_config)
    with checking(report, "tensors"):
        check_tensors(fit, report)
    with checking(report, "adapters"):
        check_adapters(fit, arguments, report)
    with checking(report, "memory"):
        fit.examine(report, Advice(fit, partial(replan, words, machine)))
    return fit


@contextmanager
def checking(report: Report, subject: str) -> Iterator[None]:
    """Whatever would stop the server becomes a failure. The package's own errors end in their remedy."""
    try:
        yield
    except Exception as error:
        for fault in faults(error):
            if fault.startswith(OF_THE_FOLDER):
                subject, fault = "model", fault.removeprefix(OF_THE_FOLDER)
            cause, remedy = cause_and_remedy(fault, REMEDIES[subject])
            if not any(finding.text == cause for finding in report.findings):
                report.fail("launch", subject, cause, remedy)


def faults(error: Exception) -> list[str]:
    """The plugin gives all its refusals in one error, a line each."""
    if isinstance(error, ValidationError):  # whose own text repeats the whole configuration
        found = [(".".join(map(str, each["loc"])), each["msg"]) for each in error.errors()]
        texts = [f"{where}: " * bool(where) + what.removeprefix("Value error, ") for where, what in found]
    else:
        texts = [str(error.args[0] if isinstance(error, KeyError) else error) or repr(error)]
    if unknown := re.match(r"unrecognized arguments: (.*)", texts[0]):
        flags = re.findall(r"(?<!\S)--[\w-]+", unknown[1]) or [unknown[1]]
        return [f"vLLM does not know {flag}; {REPLACED.get(flag, 'drop it')}" for flag in flags]
    texts[0] = re.sub(r"cannot be converted to <function loads.*", NOT_JSON, texts[0])
    lines = (line for text in texts for line in re.split(r"(?<=\.)\n(?=\S)", text))
    return [" ".join(line.split()) for line in lines]


def cause_and_remedy(fault: str, otherwise: str) -> tuple[str, str]:
    if found := REMEDY.search(fault):
        remedy = fault[found.end() :]
        return sentence(fault[: found.start()]), sentence(remedy[0].upper() + remedy[1:])
    return sentence(fault), otherwise


def sentence(text: str) -> str:
    return text.rstrip(". ") + "."


@contextmanager
def noting_log(report: Report) -> Iterator[None]:
    """What the plugin would log at start-up, such as the settings that it ignores."""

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
    """Replace names by folders, and refuse another architecture before vLLM spends 20 s inspecting it."""
    name, cache = arguments.model, arguments.download_dir
    folder = local_folder(name, arguments.revision, cache)
    arguments.model = str(folder)
    if (draft := arguments.speculative_config) and draft.get("model") not in (None, "ngram", "[ngram]"):
        own = draft["model"] != name
        draft["model"] = str(local_folder(draft["model"], draft.get("revision"), cache) if own else folder)
    tokenizer = (
        local_folder(arguments.tokenizer, arguments.tokenizer_revision, cache)
        if arguments.tokenizer
        else folder
    )
    arguments.tokenizer = str(tokenizer)
    if not has_tokenizer(tokenizer) and not holds(folder, *WEIGHTS):
        go_without_tokenizer(arguments)
    settings = Path(arguments.hf_config_path or folder) / "config.json"
    if not settings.is_file():
        raise ValueError(f"{settings.parent} has no config.json; give the folder that holds the model's own")
    overrides = arguments.hf_overrides if isinstance(arguments.hf_overrides, dict) else {}
    if architectures := (read_json(settings) | overrides).get("architectures"):
        registry.model_class(architectures)


def go_without_tokenizer(arguments: Namespace) -> None:
    """A reasoning parser cannot be built then, so it goes where vLLM checks only its name."""
    arguments.skip_tokenizer_init = True
    if parser := arguments.reasoning_parser:
        arguments.structured_outputs_config.reasoning_parser, arguments.reasoning_parser = parser, ""


def check_chat(model: Any, arguments: Namespace, report: Report) -> None:
    if model.skip_tokenizer_init:
        report.note("launch", "chat", "Not checked, as there is no tokenizer.")
        return
    from ascend_zoo.plugin.planner.conversation import Conversation

    conversation = Conversation(model, arguments)
    if len(conversation.tokenizer) <= len(conversation.tokenizer.all_special_ids):
        raise ValueError(f"{model.tokenizer} has no tokenizer; download its files, or give --tokenizer")
    if not conversation.has_template:
        text = "There is no chat template, so /v1/chat/completions will answer with an error."
        report.warn("launch", "chat", text, "Give --chat-template, or use /v1/completions.")
        return
    conversation.render(add_generation_prompt=True)
    report.ok(
        "launch", "chat", f"The tokenizer loads in mode {model.tokenizer_mode}, and its template renders."
    )
    parser = arguments.tool_call_parser
    if parser and not arguments.enable_auto_tool_choice:
        text = (
            "Without --enable-auto-tool-choice, a request that leaves the choice of tool open gets an error."
        )
        report.warn("launch", "tool calls", text, "Add that flag.")
    elif parser and (reply := conversation.tool_call()) is None:
        text = "The chat template writes no tool calls, so the parser could not be tried."
        report.warn("launch", "tool calls", text, "Give a --chat-template that has tools.")
    elif parser and reply:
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
    models = fit.whole
    for source, loader in models.loaders:
        if not holds(Path(source.model), *WEIGHTS):
            report.note("launch", "tensors", f"Not checked in {source.model}, which has no weights.")
            continue
        with naming_mtp(models.target):
            files = loader.open(Path(source.model), pickle=source.trust_remote_code)
        report.ok(
            "launch", "tensors", f"The headers of {len(files.stored):,} in {source.model} fit the model."
        )


def check_adapters(fit: Fit, arguments: Namespace, report: Report) -> None:
    has_files = holds(Path(fit.config.model_config.model), *WEIGHTS)
    for module in (fit.config.lora_config and arguments.lora_modules) or ():
        if has_files or Path(module.path).is_dir():
            adapters = DryRun(fit.whole.target, None, fit.options).runner.adapters
            assert adapters
            _, layers = adapters.read(str(local_folder(module.path, None, None).absolute()))
            report.ok("launch", "adapters", f"{module.name} fits the model, in {len(layers)} layers.")
        else:
            report.note("launch", "adapters", f"{module.name} is not checked, as {module.path} is not here.")
