"""Runs msmodelslim in its own Python environment: prepares its input, and collects its output."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT, Popen
from typing import Any

import yaml
from filelock import FileLock
from tqdm import tqdm
from transformers import AutoConfig, AutoTokenizer
from uv import find_uv_bin

from ascend_zoo.checkpoint import Files
from ascend_zoo.cli.folders import write_json
from ascend_zoo.cli.quantize.calibration import cut_samples, read_texts
from ascend_zoo.cli.quantize.recipe import Recipe
from ascend_zoo.cli.quantize.source import Source
from ascend_zoo.cli.quantize.writer import Writer
from ascend_zoo.overrides import ROPE_BASE


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "ascend-zoo"


def requirements() -> list[str]:
    """Arguments of `uv pip install`. Pinning the installed torch lets uv reuse its cached files."""
    project = metadata.distribution("ascend-zoo").read_text("extra_metadata/pyproject.toml")
    if project is None:
        raise OSError("This installation of ascend-zoo lacks its pyproject.toml: install it again")
    release, _, build = metadata.version("torch").partition("+")
    torch = [f"torch=={release}", *(["--torch-backend", build] if build else [])]
    return [*tomllib.loads(project)["tool"]["ascend-zoo"]["modelslim"], *torch]


def ensure_environment() -> Path:
    """The environment's interpreter. An interrupted installation has no stamp file, and is done again."""
    wanted = requirements()
    key = hashlib.sha256(repr((wanted, sys.base_prefix, sys.version)).encode()).hexdigest()[:12]
    folder = cache_folder() / f"modelslim-{key}"
    python, stamp = folder / "bin" / "python", folder / "complete"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not stamp.exists():
            print(f"Installing msmodelslim in {folder}, once", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            uv("venv", "--quiet", "--python", sys.executable, folder)
            uv("pip", "install", "--no-compile-bytecode", "--python", python, *wanted)
            stamp.touch()
    return python


def uv(*arguments: str | Path) -> None:
    # From the cache folder, so that the settings of a project in the working folder do not apply.
    if subprocess.run([find_uv_bin(), *arguments], cwd=cache_folder()).returncode:
        raise OSError(
            "uv could not install msmodelslim, for the reason above. "
            "If packages come from a mirror, set UV_DEFAULT_INDEX to its address and run this again."
        )


DRIVER = Path(__file__).with_name("driver.py")
SMOOTH_SCALES = "smooth_scales.safetensors"  # driver.py writes it in its working folder
DEFAULT_TEXT = "lib/*/site-packages/msmodelslim/lab_calib/mix_calib.jsonl"


def require_plain_path(path: Path, remedy: str) -> None:
    if re.search(r"[^\w/.-]", str(path), re.ASCII):
        raise ValueError(f"msmodelslim takes only A-Z, a-z, 0-9 and _/.- in paths, unlike {path}: {remedy}")


def run(source: Source, files: Files, recipe: Recipe, texts: list[str] | None, output: Path) -> None:
    """Fill `output` with weights and their description. Its parent is scratch space."""
    require_plain_path(cache_folder(), "set XDG_CACHE_HOME to another folder")
    for name in recipe.needs:
        if not (source.folder / name).exists():
            raise ValueError(
                f"msmodelslim's {recipe.adapter} adapter needs {name}, as in the published full-size model, "
                f"and {source.name} lacks it: give the FP8 release, where --scheme w8a8-dynamic always works"
            )
        require_plain_path((source.folder / name).resolve(), "move the model")
    model, dataset, plan, saved = (output.parent / name for name in ("in", "text.json", "plan.yaml", "out"))
    tokenizer = stage(source, model)
    for name in recipe.needs:  # msmodelslim's adapter refuses symlinks for these files
        (model / name).unlink()
        shutil.copyfile(source.folder / name, model / name)
    python = ensure_environment()
    samples: list[str] = []
    if recipe.calibrated:
        texts = texts or read_texts(next(python.parents[1].glob(DEFAULT_TEXT)))
        samples, tokens = cut_samples(texts, tokenizer, source.config["max_position_embeddings"])
        print(f"Calibrating on {len(samples)} samples, {tokens} tokens", file=sys.stderr)
    write_json(dataset, samples)
    plan.write_text(yaml.safe_dump(recipe.plan(dataset), sort_keys=False))
    command = [python, "-I", DRIVER, "quant", "--device", "cpu", "--model_type", recipe.adapter]
    command += ["--model_path", model, "--save_path", saved, "--config_path", plan]
    drafts = source.config.get("num_nextn_predict_layers", 0) if recipe.keep is None else 0
    run_with_progress(command, source.config["num_hidden_layers"] + drafts, output.parent)
    for path in saved.iterdir():  # msmodelslim also copied our staged config and tokenizer there
        if path.name.startswith("quant_model") or path.name == "optional":
            path.rename(output / path.name)
    writer = Writer(output)
    # LoRA adapters are trained on the float model, so the server must know how smoothing rescaled it.
    smoothing: dict[str, object] = {"smoothed": any("smooth" in step["type"] for step in recipe.prepare)}
    if (scales := output.parent / SMOOTH_SCALES).exists():
        (output / "optional").mkdir(exist_ok=True)
        scales.rename(output / "optional" / SMOOTH_SCALES)
        smoothing["smooth_scales"] = f"optional/{SMOOTH_SCALES}"
    for name in files.stored:
        if recipe.keep and name.startswith(recipe.keep):
            writer.add(name, files.stored[name].read(), "FLOAT")
    writer.finish(**smoothing)


def stage(source: Source, folder: Path) -> Any:
    """Link the weights, and write a config and tokenizer for transformers 4. Returns the tokenizer."""
    folder.mkdir()
    for file in source.folder.glob("*.safetensors*"):
        (folder / file.name).symlink_to(file)
    # transformers 4 ignores version 5's rope_parameters, and would calibrate with default rotary settings.
    rope = dict(AutoConfig.from_pretrained(source.folder, trust_remote_code=False).rope_parameters)
    config = source.config | {key: rope.pop(key) for key in ROPE_BASE if key in rope}
    config.pop("auto_map", None)
    if config.pop("rope_parameters", None):
        config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    write_json(folder / "config.json", config)
    tokenizer_files = ("tokenizer.json", "tokenizer.model", "vocab.json")
    if not any((source.folder / name).exists() for name in tokenizer_files):
        raise ValueError(f"{source.name} has no tokenizer: copy the model's tokenizer files into it")
    tokenizer = AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False).backend_tokenizer
    tokenizer.no_truncation()
    tokenizer.save(str(folder / "tokenizer.json"))
    # msmodelslim pads nothing, yet fails without a padding token, and Llama 3 has none.
    padding = tokenizer.id_to_token(min(tokenizer.get_added_tokens_decoder(), default=0))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": padding}
    write_json(folder / "tokenizer_config.json", settings)
    return tokenizer


def run_with_progress(command: list[Any], layers: int, scratch: Path) -> None:
    """Run msmodelslim with a progress bar over the layers. Its log is kept only if it fails."""
    lines = []
    tool = Popen(command, cwd=scratch, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, text=True, errors="replace")
    with tool, tqdm(desc="Quantizing", total=layers, unit="layer", miniters=1, smoothing=0) as bar:
        try:
            for line in tool.stdout or ():
                lines.append(line)
                if started := re.search(r'Run processor .* for "model\.layers\.(\d+)"', line):
                    bar.update(max(0, int(started[1]) - bar.n))
            if tool.wait() == 0:
                bar.update(layers - bar.n)
                return
        finally:
            tool.kill()
            tool.wait()
    log = cache_folder() / f"failed-{scratch.name.rpartition('-')[2]}.log"
    log.write_text("".join(lines))
    # msmodelslim's last error always blames the version of transformers, so report the first two instead.
    causes = re.findall(r"^[\w.]*(?:Error|Exception): .*", "".join(lines), re.MULTILINE)[:2]
    ending = "killed, probably for lack of memory" if tool.returncode == -9 else f"status {tool.returncode}"
    raise OSError(f"msmodelslim failed: {', then '.join(causes) or ending}. Its log is {log}")
