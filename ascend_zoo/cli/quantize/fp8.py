"""Converts an FP8 checkpoint to int8 as the loader does, and saves it so that start-up need not."""

from pathlib import Path

import torch
from tqdm import tqdm

from ascend_zoo.checkpoint import Files, Format, detect_format
from ascend_zoo.checkpoint.files.sources import FLOATS, FP8_SCALE, Wanted
from ascend_zoo.cli.quantize.source import Source
from ascend_zoo.cli.quantize.writer import Writer
from ascend_zoo.quantization.dynamic import round_rows


def format_of(source: Source) -> Format:
    return detect_format(source.folder, source.quantization, "int8")


def convert(source: Source, files: Files, output: Path) -> None:
    format, writer = format_of(source), Writer(output)
    half = "float16" in (source.config.get("dtype"), source.config.get("torch_dtype"))
    names = [name for name in files.stored if not name.endswith(FP8_SCALE)]
    for name in tqdm(names, desc="Converting", unit="tensor"):
        tensor = files.read(name, Wanted(files.stored[name].shape, FLOATS), ())
        layer, _, suffix = name.rpartition(".")
        if suffix == "weight" and (kind := format.scheme(layer)) != "FLOAT":
            values, scale = round_rows(tensor)
            writer.add(name, values, kind)
            writer.add(f"{name}_scale", scale[:, None], kind)
            writer.add(f"{name}_offset", torch.zeros(len(scale), 1), kind)
        elif files.is_fp8(name):
            writer.add(name, tensor.to(torch.float16 if half else torch.bfloat16), "FLOAT")
        else:
            writer.add(name, tensor, "FLOAT")
    writer.finish(smoothed=False)
