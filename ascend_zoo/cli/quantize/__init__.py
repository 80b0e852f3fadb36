"""`ascend-zoo quantize`: a ModelSlim checkpoint from a float or FP8 one."""

import argparse
import shlex
import sys
from pathlib import Path
from typing import Any

from ascend_zoo.cli.folders import new_folder, require_vacant
from ascend_zoo.cli.quantize.calibration import read_texts
from ascend_zoo.cli.quantize.recipe import SCHEMES, find_recipe
from ascend_zoo.cli.quantize.source import Source
from ascend_zoo.cli.signals import interrupt_on_termination


def quantize(model: str, folder: Path, scheme: str = "w8a8", calibration: Path | None = None) -> str:
    """Write the checkpoint into a new or empty folder, and return a summary. Cheap checks come first."""
    require_vacant(folder)
    texts = read_texts(calibration) if calibration else None
    source = Source(model)
    recipe = None if source.fp8 and scheme == "w8a8-dynamic" else find_recipe(source, scheme)
    if texts and not (recipe and recipe.calibrated):
        raise ValueError(f"{scheme} of this model uses no calibration text: leave out --calibration")
    # These import torch and transformers, which take seconds.
    from ascend_zoo.cli.quantize import checks, modelslim, rounding

    checks.require_served(source.architecture)  # before any weight is fetched
    with new_folder(folder) as staged:
        if recipe and recipe.adapter:
            modelslim.require_plain_path(staged.parents[1], "choose an OUT in another folder")
        files = checks.open_checkpoint(source.folder)
        checks.require_space(files, staged, recipe)
        type_of = recipe.type_of if recipe else rounding.format_of(source).scheme
        if recipe and recipe.adapter:
            modelslim.run(source, files, recipe, texts, staged)
        else:
            rounding.convert(source, files, type_of, staged)
        source.copy_settings(staged)
        return checks.check_output(files, staged, type_of)


def add_command(commands: Any) -> None:
    summary = "write a quantized copy of a model, in ModelSlim's format"
    parser = commands.add_parser("quantize", help=summary, description=summary)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a float or FP8 checkpoint: a folder or a hub name")
    add("folder", metavar="OUT", type=Path, help="a new or empty folder")
    add(
        "--scheme",
        type=lambda text: text.lower().replace("_", "-"),
        choices=SCHEMES,
        default="w8a8",
        help="default: w8a8. On an FP8 checkpoint, w8a8-dynamic needs no calibration and no msmodelslim",
    )
    samples = "text like your traffic, as JSON Lines, JSON or plain text (default: msmodelslim's own mix)"
    add("--calibration", metavar="FILE", type=Path, help=samples)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> None:
    interrupt_on_termination()
    try:
        summary = quantize(options.model, options.folder, options.scheme, options.calibration)
    except KeyboardInterrupt:
        print(f"\nInterrupted; nothing was written to {options.folder}", file=sys.stderr)
        sys.exit(130)
    print(f"Wrote {options.folder}: {summary}\nServe it with: vllm serve {shlex.quote(str(options.folder))}")
